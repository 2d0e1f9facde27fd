// What all threads share about sparse rows X. With Z = X diag(scale), R = Z'Z - mean mean' is never formed.
#pragma once

#include "packed_rows.hpp"
#include "solver.hpp"
#include "team.hpp"

namespace netinterp {

struct WeightedRow {
    int row;
    double weight;
};

// sums[j] += weight * X[row, j], for each of these rows.
void scatter(const Compressed& rows, const std::vector<WeightedRow>& chosen, double* sums);

class SparseGram {
public:
    // Computes the whole rows of R for the most frequent columns, which every other node would otherwise repeat.
    SparseGram(const SparseRows& data, const Kernels& kernels, Team& team);

    int size() const { return data.by_column.lines; }
    int slot(int column) const { return slots_[column]; }  // among the stored rows, or -1
    const double* stored(int slot) const { return exact_.data() + static_cast<std::size_t>(slot) * size(); }
    const PackedRows& packed() const { return packed_; }

    const SparseRows& data;
    std::vector<double> mean;      // of a column of Z, times the root of the number of rows
    std::vector<double> diagonal;  // of R
    std::vector<float> largest;    // a bound on each row of R
    double largest_mean = 0;

private:
    std::vector<int> frequent_, slots_;
    Pages<double> exact_;
    PackedRows packed_;
};

}  // namespace netinterp
