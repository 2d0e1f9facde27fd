#include "descent.hpp"

namespace netinterp {

std::size_t Descent::row_start(int a) const {
    const std::size_t lanes = kernels_.lanes, within = a & (lanes - 1), first = a - within;
    return (first + lanes) * first / 2 + within * lanes;
}

Panels Descent::panels() {
    return {round_up(size_, kernels_.lanes) / kernels_.lanes,
            lower_.data(),
            diagonal_.data(),
            inverse_.data(),
            target_.data(),
            x_.data(),
            later_.data(),
            history_.data()};
}

void Descent::keep(const int* positions, int count) {
    const int lanes = kernels_.lanes;
    size_ = count;
    ready_ = 0;
    for (int a = 0; a < size_;
         ++a) {  // in place: a row only ever moves to an earlier row, and along it to the front
        const float* from = &lower_[row_start(positions[a])];
        float* to = &lower_[row_start(a)];
        for (int b = 0; b < a; ++b) to[in_tiles(b, lanes)] = from[in_tiles(positions[b], lanes)];
    }
}

void Descent::extend(const WorkingSet& set) {
    const int lanes = kernels_.lanes, n = set.size(), padded = round_up(n, lanes);
    at_least(lower_, row_start(padded));
    at_least(history_, 2 * kDepth * padded);
    for (auto* vector : {&diagonal_, &inverse_, &target_, &x_, &later_}) at_least(*vector, padded);

    const int* members = set.members.data();
    for (int a = size_; a < n;) {
        const int end = std::min(n, round_up(a + 1, lanes));
        source_.gather_rows(members, a, end, &lower_[row_start(a)], lanes);
        a = end;
    }
    for (int b = 0; b < padded && n < padded; b += lanes)
        std::fill_n(&lower_[row_start(n) + in_tiles(b, lanes)], (padded - n) * lanes, 0.f);

    const int first = std::min(ready_, size_);
    source_.gather(set.node, members + first, n - first, target_.data() + first);
    std::fill(target_.begin() + n, target_.begin() + padded, 0.f);
    for (int a = first; a < padded; ++a)
        diagonal_[a] = a < n ? static_cast<float>(source_.diagonal(members[a])) : 0;
    for (int a = first; a < padded; ++a)
        inverse_[a] = (diagonal_[a] > 1e-30f) * kRelaxation / (diagonal_[a] + 1e-37f);
    for (int corner = first / lanes * lanes; corner < padded; corner += lanes)
        kernels_.mirror(&lower_[row_start(corner) + in_tiles(corner, lanes)], &diagonal_[corner]);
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
    double worst = 0, own = 0, mass = source_.largest(set.node);
    for (int a = 0; a < size_; ++a) {
        const int j = set.members[a];
        worst = std::max(worst, set.violation(set.x[a], gradient_[a]));
        mass += std::abs(set.x[a]) * source_.largest(j);
        own = std::max(own, std::abs(set.x[a]) * diagonal_[a]);
    }
    // Entries were rounded to float32, and may differ from their mirror images by as much again.
    return worst + mass * 0x1p-22 + own * 0x1p-24;
}

}  // namespace netinterp
