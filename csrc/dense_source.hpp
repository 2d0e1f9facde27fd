// R as a stored matrix: entries come from the matrix itself, and scans from its 16-bit sketch.
#pragma once

#include "sketch.hpp"
#include "source.hpp"

namespace netinterp {

class DenseSource final : public Source {
public:
    DenseSource(const Matrix& matrix, const Sketch& sketch, const Kernels& kernels)
        : Source(sketch.diagonal(), sketch.largest()),
          matrix_(matrix),
          kernels_(kernels),
          sum_(sketch.rows(), kernels),
          scores_(sketch.rows().width()) {}

    void gather(int i, const int* columns, int count, float* out) override {
        matrix_.gather(i, columns, count, out);
    }
    void gather(int i, const int* columns, int count, double* out) override {
        matrix_.gather(i, columns, count, out);
    }

    void gather_rows(const int* members, int first, int last, float* out, int lanes) override {
        const auto gather = lanes == 16  ? &Matrix::gather_rows<16>
                            : lanes == 8 ? &Matrix::gather_rows<8>
                                         : &Matrix::gather_rows<4>;
        (matrix_.*gather)(members, first, last, out);
    }

    void scan(const WorkingSet& set, double tol, Shortlist& shortlist) override {
        sum_.clear();
        set.for_each_term([&](int j, double weight) { sum_.add(j, weight); });
        sum_.write(scores_.data());
        shortlist.open(set.penalty, tol, sum_.error());
        list_outside(set, scores_.data(), matrix_.size(), kernels_, shortlist);
    }

    double gradient(const WorkingSet& set, int column) override {
        entries_.resize(set.size());
        matrix_.gather(column, set.members.data(), set.size(), entries_.data());
        return matrix_(set.node, column) - kernels_.dot(entries_.data(), set.x.data(), set.size());
    }

    int room(int size) const override { return std::max(16, size); }
    int settled(int size) const override { return 8 + size / 4; }

private:
    const Matrix& matrix_;
    const Kernels& kernels_;
    RowSum sum_;
    Aligned<float> scores_;
    std::vector<double> entries_;
};

}  // namespace netinterp
