// The few candidates on which one node's lasso is solved at a time.
#pragma once

#include <cmath>
#include <vector>

namespace netinterp {

struct WorkingSet {
    int node = 0;
    double penalty = 0;
    std::vector<int> members;
    std::vector<double> x;  // one coefficient for each member

    int size() const { return static_cast<int>(members.size()); }

    // Calls function(column, weight) on each row of R in the sum that makes the gradient.
    template <class Function>
    void for_each_term(Function function) const {
        function(node, -1.0);
        for (int a = 0; a < size(); ++a)
            if (x[a] != 0) function(members[a], x[a]);
    }

    // How far a coefficient with this (negative) gradient is from the KKT conditions; below 0 if it has room.
    double violation(double coefficient, double gradient) const {
        return coefficient == 0 ? std::abs(gradient) - penalty
                                : std::abs(gradient - std::copysign(penalty, coefficient));
    }
};

}  // namespace netinterp
