// Coordinate descent in float32 on a dense copy of the working set's triangle: the fast method.
#pragma once

#include "source.hpp"

namespace netinterp {

class Descent {
public:
    Descent(Source& source, const Kernels& kernels) : source_(source), kernels_(kernels) {}

    void clear() { size_ = 0; }
    // Follows the working set when it keeps only the members at these increasing positions.
    void keep(const int* positions, int count);
    // Improves set.x, taking in any members appended since the last call. False if convergence was slow.
    bool solve(WorkingSet& set, double tol);
    // A strict bound on the KKT residual within the working set, as of the last solve().
    double residual(const WorkingSet& set);

private:
    void extend(const WorkingSet& set);
    std::size_t row_start(int a) const;
    Panels panels();

    Source& source_;
    const Kernels& kernels_;
    int size_ = 0;   // members whose rows are in lower_
    int ready_ = 0;  // members whose entries in the other arrays are current
    Aligned<float> lower_, diagonal_, inverse_, target_, x_, later_, history_;
    Aligned<double> wide_x_, gradient_;
};

}  // namespace netinterp
