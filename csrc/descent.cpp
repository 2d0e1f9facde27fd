#include "descent.hpp"

namespace netinterp {
namespace {

template <class Vector>
void reserve(Vector& vector, std::size_t size) {
    if (vector.size() < size) vector.resize(size);
}

}  // namespace

std::size_t Descent::row_start(int a) const {
    const std::size_t lanes = kernels_.lanes, within = a & (lanes - 1), first = a - within;
    return (first + lanes) * (first / 2 + within);
}

Panels Descent::panels() {
    return {round_up(size_, kernels_.lanes) / kernels_.lanes,
            lower_.data(),
            corners_.data(),
            diagonal_.data(),
            inverse_.data(),
            target_.data(),
            x_.data(),
            later_.data(),
            history_.data()};
}

void Descent::keep(const int* positions, int count) {
    size_ = count;
    ready_ = 0;
    for (int a = 0; a < size_; ++a) {  // in place: entries only ever move towards the front
        const float* from = &lower_[row_start(positions[a])];
        float* to = &lower_[row_start(a)];
        for (int b = 0; b < a; ++b) to[b] = from[positions[b]];
        std::fill(to + a, to + (a | (kernels_.lanes - 1)) + 1, 0.f);
    }
}

void Descent::extend(const WorkingSet& set) {
    const int lanes = kernels_.lanes, n = set.size(), padded = round_up(n, lanes);
    reserve(lower_, row_start(padded));
    reserve(corners_, static_cast<std::size_t>(padded) * lanes);
    reserve(history_, 3 * kDepth * padded);
    for (auto* vector : {&diagonal_, &inverse_, &target_, &x_, &later_}) reserve(*vector, padded);

    std::fill(lower_.begin() + row_start(size_), lower_.begin() + row_start(padded), 0.f);
    for (int a = size_; a < n; ++a) source_.gather(set.members[a], set.members.data(), a, &lower_[row_start(a)]);

    const int first = std::min(ready_, size_);
    source_.gather(set.node, set.members.data() + first, n - first, target_.data() + first);
    for (int a = first; a < padded; ++a) {
        diagonal_[a] = a < n ? static_cast<float>(source_.diagonal(set.members[a])) : 0;
        inverse_[a] = diagonal_[a] > 1e-30f ? kRelaxation / diagonal_[a] : 0;
        if (a >= n) target_[a] = 0;
        const int lane = a & (lanes - 1), corner = a - lane;
        const float* row = &lower_[row_start(a) + corner];
        for (int l = 0; l < lanes; ++l) corners_[(corner + l) * lanes + lane] = row[l] * inverse_[a];
    }
    ready_ = size_ = n;
}

bool Descent::solve(WorkingSet& set, double tol) {
    extend(set);
    std::fill(x_.begin() + size_, x_.begin() + round_up(size_, kernels_.lanes), 0.f);
    for (int a = 0; a < size_; ++a) x_[a] = static_cast<float>(set.x[a]);
    // About the number of sweeps that cost as much as the active-set method.
    const int patience = 30 + size_;
    const bool converged =
        kernels_.descend(panels(), static_cast<float>(set.penalty), static_cast<float>(tol), patience);
    if (!std::all_of(x_.begin(), x_.begin() + size_, [](float value) { return std::abs(value) < 1e6f; }))
        return false;
    std::copy_n(x_.begin(), size_, set.x.begin());
    return converged;
}

double Descent::residual(const WorkingSet& set) {
    const int padded = round_up(size_, kernels_.lanes);
    wide_x_.assign(set.x.begin(), set.x.end());
    wide_x_.resize(padded);
    gradient_.assign(target_.begin(), target_.begin() + padded);
    kernels_.subtract_product(panels(), wide_x_.data(), gradient_.data());
    double worst = 0, mass = source_.largest(set.node);
    for (int a = 0; a < size_; ++a) {
        const int j = set.members[a];
        worst = std::max(worst, set.violation(set.x[a], gradient_[a] - source_.diagonal(j) * set.x[a]));
        mass += std::abs(set.x[a]) * source_.largest(j);
    }
    // Entries were rounded to float32, and may differ from their mirror images by as much again.
    return worst + mass * 0x1p-22;
}

}  // namespace netinterp
