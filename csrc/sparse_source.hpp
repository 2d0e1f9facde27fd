// R computed from sparse rows as it is needed: the entries among one node's candidates, and whole gradients.
#pragma once

#include "column_descent.hpp"
#include "source.hpp"

namespace netinterp {

class SparseSource final : public Source {
public:
    SparseSource(const SparseGram& gram, const Kernels& kernels, Team& team);

    void start(int node) override;
    void gather(int i, const int* columns, int count, float* out) override { read(i, columns, count, out); }
    void gather(int i, const int* columns, int count, double* out) override { read(i, columns, count, out); }
    void scan(const WorkingSet& set, double tol, Shortlist& shortlist) override;
    double gradient(const WorkingSet& set, int column) override;
    int room(int size) const override { return std::max({128, std::min(4 * size, 768), size / 2}); }
    std::optional<double> solve_if_large(WorkingSet& set, double tol) override;

private:
    // One entry of Z in an admitted column. Those of a row are chained, so that only pairs that meet cost anything.
    struct Link {
        double value;
        std::uint32_t next;  // 0 ends a chain
        int place;
    };

    int admit(int column);
    template <class T>
    void read(int i, const int* columns, int count, T* out);
    void list_touched(const WorkingSet& set, double shift, Shortlist& shortlist);

    const SparseGram& gram_;
    const SparseRows& data_;
    const Kernels& kernels_;
    Team& team_;

    std::vector<int> admitted_, places_;  // columns in order of admission, and each column's place there or -1
    std::vector<double> triangle_;        // R among them, row after row
    std::vector<int> stored_places_, chained_rows_;
    std::vector<Link> links_;
    Pages<std::uint32_t> heads_;  // each row's latest link

    RowSum stored_sum_;
    Pages<double> residual_, sums_;  // for each row and each column; zero between scans
    std::vector<WeightedRow> touched_;
    Aligned<float> scores_;
    std::vector<double> entries_;

    ColumnDescent column_descent_;
    bool large_ = false;  // whether that has taken over
};

}  // namespace netinterp
