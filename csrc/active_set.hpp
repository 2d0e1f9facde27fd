// An active-set method in float64 with an updated Cholesky factor: the exact method. Its speed does not depend
// on conditioning, so it takes over for collinear neurons and for tolerances beyond float32.
#pragma once

#include "source.hpp"
#include "team.hpp"

namespace netinterp {

class ActiveSet {
public:
    ActiveSet(Source& source, const Kernels& kernels, Team& team)
        : source_(source), kernels_(kernels), team_(team) {}

    // Improves set.x and returns the KKT residual within the working set; infinity if the objective is unbounded.
    double solve(WorkingSet& set, double tol);

private:
    struct Active {
        int position;  // in the working set
        double sign;
    };

    int count() const { return static_cast<int>(active_.size()); }
    double* factor_row(int k) { return factor_.data() + static_cast<std::size_t>(k) * (k + 1) / 2; }
    void forward_substitute(double* values, int n);
    double add(const WorkingSet& set, int position, double sign);
    void drop(int k);
    bool newton_step(WorkingSet& set);
    void minimize(WorkingSet& set, bool singular);
    void update_gradient(const WorkingSet& set);

    Source& source_;
    const Kernels& kernels_;
    Team& team_;
    std::vector<Active> active_;
    std::vector<double> factor_;         // lower triangular, row after row, with reciprocals on the diagonal
    std::vector<Aligned<double>> rows_;  // of the matrix over the working set, one for each active member
    Aligned<double> target_, gradient_, excess_, step_, cosines_, sines_;
};

}  // namespace netinterp
