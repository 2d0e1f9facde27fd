// A view of the caller's sparse matrix, by rows or by columns, in either precision.
#pragma once

#include <cstdint>

#include "pages.hpp"

namespace netinterp {

struct Compressed {
    int lines;   // rows, if it is stored by rows
    int length;  // of a line
    const std::int64_t* starts;
    const int* indices;   // none twice in one line
    const float* narrow;  // the values, unless they are...
    const double* wide;   // ...here

    std::int64_t count(int line) const { return starts[line + 1] - starts[line]; }

    // Calls function(index, value) on each stored entry of the line.
    template <class Function>
    void for_each(int line, Function function) const {
        const auto walk = [&, indices = indices](const auto* values) {
            for (auto k = starts[line], end = starts[line + 1]; k < end; ++k)
                function(indices[k], double{values[k]});
        };
        narrow ? walk(narrow) : walk(wide);
    }

    // Asks for the front of a line; the processor finds the rest of a long one by itself.
    void fetch(int line) const {
        const std::int64_t first = starts[line], last = first + (count(line) < 48 ? count(line) : 48);
        for (std::int64_t k = first; k < last + 15; k += 16) {
            const std::int64_t at = k < last ? k : last;
            prefetch(indices + at);
            narrow ? prefetch(narrow + at) : prefetch(wide + at);
        }
    }
};

}  // namespace netinterp
