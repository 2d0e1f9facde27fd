#include "sketch.hpp"

#include <random>
#include <stdexcept>
#include <string>

namespace netinterp {
namespace {

constexpr int kRowsPerTask = 64;
constexpr float kLargest = 1e25f;  // keeps float32 sums finite

Aligned<float> probe(int n, unsigned seed) {
    std::minstd_rand random(seed);
    Aligned<float> values(n);
    for (float& value : values) value = static_cast<float>(random() % 2001) / 1000 - 1;
    return values;
}

}  // namespace

Sketch::Sketch(const Matrix& matrix, const Kernels& kernels, Team& team)
    : rows_(matrix.size(), matrix.size()), diagonal_(matrix.size()) {
    const int p = matrix.size(), width = rows_.width();
    // Symmetry is tested as u'Rv = v'Ru for fixed random u and v, which needs no slow pass down the columns.
    const Aligned<float> u = probe(width, 1), v = probe(width, 2024);
    std::vector<double> skew(p);
    // Neighbouring tasks lie far apart, so that two threads do not wait on the same fresh page.
    const int tasks = round_up(p, 2 * kRowsPerTask) / kRowsPerTask;
    team.run(tasks, [&] {
        return [&, entries = Aligned<float>(width)](int task) mutable {
            const int first = (task / 2 + task % 2 * (tasks / 2)) * kRowsPerTask;
            for (int i = first; i < std::min(p, first + kRowsPerTask); ++i) {
                matrix.copy_row(i, entries.data());
                entries[i] = 0;
                diagonal_[i] = matrix(i, i);
                const RowSummary row = kernels.summarize(entries.data(), u.data(), v.data(), width);
                skew[i] = double{row.dot_u} * v[i] - double{row.dot_v} * u[i];
                if (!std::isfinite(skew[i]) || !(row.largest < kLargest && std::abs(diagonal_[i]) < kLargest))
                    throw std::invalid_argument(
                        "The matrix holds NaN, infinity or a value beyond 1e25. If a constant "
                        "neuron caused it, Moments.correlation() handles those.");
                if (diagonal_[i] < 0)
                    throw std::invalid_argument(
                        "The matrix has a negative diagonal entry, so it is not a "
                        "correlation or covariance matrix.");
                rows_.store(i, entries.data(), row.largest, kernels);
            }
        };
    });

    double total = 0, scale = 0;
    for (int i = 0; i < p; ++i)
        total += skew[i], scale += double{largest()[i]} * largest()[i] + diagonal_[i] * diagonal_[i];
    // The allowance covers float32 entries, and float32 sums whose error grows with their length.
    if (std::abs(total) > (2e-6 + 4e-8 * std::sqrt(p)) * std::sqrt(scale * p))
        throw std::invalid_argument(
            "The matrix is not symmetric. Pass the whole correlation matrix, or (R + R.T) / 2.");
}

}  // namespace netinterp
