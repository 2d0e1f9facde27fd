// One node's lasso: solve on a working set, scan the full gradient for violators, take them in, and repeat.
#pragma once

#include "active_set.hpp"
#include "descent.hpp"
#include "solver.hpp"

namespace netinterp {

// Holds one thread's scratch space. Nothing carries over from one node to the next.
class NodeSolver {
public:
    NodeSolver(const Problem& problem, Source& source, const Kernels& kernels, Team& team);

    Row solve(int node);

private:
    void start(int node);
    void scan();
    double improve(double rough_accuracy);
    double certify_outside();
    void prune();
    int grow();
    Row finish(double residual);

    const Problem& problem_;
    Source& source_;
    const Kernels& kernels_;
    Team& team_;
    Descent descent_;
    ActiveSet active_set_;
    WorkingSet set_;
    bool exact_ = false;      // whether a float64 method has taken over
    bool unbounded_ = false;  // whether the objective has no minimum

    Shortlist shortlist_;
    float top_score_ = 0;  // of the last scan

    std::vector<int> kept_;
    std::vector<std::uint64_t> marks_;  // a bit for each column; clear between nodes
};

}  // namespace netinterp
