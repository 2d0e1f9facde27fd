// Sparse codes: a non-negative lasso for each of many rows, all on one Gram matrix.
#pragma once

#include <cstddef>
#include <functional>

namespace netinterp {

// For each row, minimise c'Gc / 2 - p'c + penalty * sum(c) over c >= 0. Where that would take more than
// `max_active` units, the penalty rises to the first value on the path at which another is about to enter.
struct Coding {
    const double* gram;        // units by units, with a diagonal of at most 1
    const float* projections;  // rows by units
    const float* penalties;    // one a row
    std::size_t n_rows;
    int n_units;
    int max_active;
};

// `codes` is rows by units. A row that is not finite gets NaN. `poll` throws to abandon the work.
void code(const Coding& coding, float* codes, int n_threads, const std::function<void()>& poll);

}  // namespace netinterp
