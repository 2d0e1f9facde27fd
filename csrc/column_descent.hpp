// A lasso solved on the sparse columns themselves, in memory that is linear in its size. It is for hubs: a column
// that fires in most rows can have tens of thousands of neighbours.
#pragma once

#include "sparse_gram.hpp"
#include "working_set.hpp"

namespace netinterp {

class ColumnDescent {
public:
    ColumnDescent(const SparseGram& gram, Team& team) : gram_(gram), team_(team) {}

    // Improves set.x and returns the KKT residual within the working set.
    double solve(WorkingSet& set, double tol);
    // The negative gradient at any column, as of the last solve().
    double gradient(int column) const { return product(residual_, column); }

private:
    // A combination of centred columns: `rows` less a constant, which `shift` stands for.
    struct Combination {
        std::vector<double> rows;
        double shift = 0;
    };

    void clear(Combination& combination) const;
    void add(Combination& combination, int column, double weight) const;
    double product(const Combination& combination, int column) const;
    double refresh(const WorkingSet& set);
    void sweep(WorkingSet& set);
    void conjugate_gradients(WorkingSet& set, double tol, int max_steps);

    const SparseGram& gram_;
    Team& team_;
    Combination residual_, image_;
    std::vector<double> gradients_;
    double objective_ = 0;
};

}  // namespace netinterp
