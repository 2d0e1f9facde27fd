// R computed from sparse rows as it is needed: the entries among one node's candidates, and whole gradients.
#pragma once

#include "chains.hpp"
#include "column_descent.hpp"
#include "sparse_scan.hpp"

namespace netinterp {

class SparseSource final : public Source {
public:
    SparseSource(const SparseGram& gram, LeaderBoard& board, const std::vector<double>& penalty,
                 const Kernels& kernels, Team& team);

    void start(int node) override;
    void gather(int i, const int* columns, int count, float* out) override { read(i, columns, count, out); }
    void gather(int i, const int* columns, int count, double* out) override { read(i, columns, count, out); }
    void scan(const WorkingSet& set, double tol, Shortlist& shortlist) override;
    double gradient(const WorkingSet& set, int column) override;
    int room(int size) const override { return std::max({128, std::min(4 * size, 768), size / 2}); }
    int settled(int size) const override { return room(size); }
    std::optional<double> solve_if_large(WorkingSet& set, double tol) override;

private:
    int admit(int column);
    template <class T>
    void read(int i, const int* columns, int count, T* out);

    const SparseGram& gram_;
    const SparseRows& data_;

    std::vector<int> admitted_, places_;  // columns in order of admission, and each column's place there or -1
    std::vector<double> triangle_;        // R among them, row after row
    std::vector<int> stored_places_;      // of the columns whose rows of R are stored
    Chains chains_;                       // of all the others
    std::vector<double> weights_;         // of each place in the gradient; empty until one is recomputed
    double shift_ = 0;                    // their product with the means of the chained columns

    SparseScan scan_;
    ColumnDescent column_descent_;
    bool large_ = false;  // whether that has taken over
};

}  // namespace netinterp
