#include "active_set.hpp"

#include <limits>

namespace netinterp {
namespace {

// A member with less unexplained variance than this is spanned by the others, and gets this as its pivot. The next
// step then runs along the null direction until a coefficient reaches zero: the exchange that a singular matrix
// needs.
constexpr double kSingular = 1e-12;

}  // namespace

void ActiveSet::forward_substitute(double* values, int n) {
    for (int k = 0; k < n; ++k) {
        const double* row = factor_row(k);
        values[k] = (values[k] - kernels_.dot(row, values, k)) * row[k];
    }
}

// Returns the share of the new member's variance that the others leave unexplained.
double ActiveSet::add(const WorkingSet& set, int position, double sign) {
    const int k = count();
    if (k >= 64) team_.checkpoint();
    if (static_cast<int>(rows_.size()) == k) rows_.emplace_back();
    Aligned<double>& entries = rows_[k];
    entries.resize(set.size());
    source_.gather(set.members[position], set.members.data(), set.size(), entries.data());

    factor_.resize(std::max(factor_.size(), static_cast<std::size_t>(k + 1) * (k + 2) / 2));
    double* row = factor_row(k);
    for (int a = 0; a < k; ++a) row[a] = entries[active_[a].position];
    forward_substitute(row, k);
    const double pivot = entries[position] - kernels_.dot(row, row, k),
                 variance = std::max(entries[position], 1e-100);
    row[k] = 1 / std::sqrt(std::max(pivot, kSingular * variance));
    active_.push_back({position, sign});
    return pivot / variance;
}

// Each later row moves up by one, and Givens rotations clear the entry that this leaves above the diagonal.
void ActiveSet::drop(int k) {
    for (int a = k + 1; a < count(); ++a) {
        const double* from = factor_row(a);
        double* to = factor_row(a - 1);
        std::copy_n(from, k, to);
        double carry = from[k];
        for (int b = k; b < a - 1; ++b) {
            to[b] = cosines_[b] * carry + sines_[b] * from[b + 1];
            carry = cosines_[b] * from[b + 1] - sines_[b] * carry;
        }
        const double last = 1 / from[a], inverse = 1 / std::sqrt(carry * carry + last * last);
        cosines_[a - 1] = carry * inverse;
        sines_[a - 1] = last * inverse;
        to[a - 1] = inverse;
    }
    std::rotate(rows_.begin() + k, rows_.begin() + k + 1, rows_.begin() + count());
    std::copy(excess_.begin() + k + 1, excess_.begin() + count(), excess_.begin() + k);
    active_.erase(active_.begin() + k);
}

// A Newton step with the signs held. It stops where a coefficient reaches zero; that member leaves, and the result
// is false.
bool ActiveSet::newton_step(WorkingSet& set) {
    if (count() >= 64) team_.checkpoint();
    std::copy_n(excess_.begin(), count(), step_.begin());
    forward_substitute(step_.data(), count());
    for (int k = count() - 1; k >= 0; --k) {
        step_[k] *= factor_row(k)[k];
        kernels_.add_scaled(-step_[k], factor_row(k), step_.data(), k);
    }
    double length = 1;
    int blocking = -1;
    for (int k = 0; k < count(); ++k) {
        const double room = std::abs(set.x[active_[k].position]), approach = -step_[k] * active_[k].sign;
        if (length * approach > room) length = room / approach, blocking = k;
    }
    for (int k = 0; k < count(); ++k) {
        double& x = set.x[active_[k].position];
        x += length * step_[k];
        if (k == blocking || x * active_[k].sign < 0) x = 0;
        excess_[k] *= 1 - length;
    }
    if (blocking >= 0) drop(blocking);
    return blocking < 0;
}

void ActiveSet::minimize(WorkingSet& set, bool singular) {
    for (int k = 0; k < count(); ++k) excess_[k] = gradient_[active_[k].position] - set.penalty * active_[k].sign;
    if (!singular) {
        while (!newton_step(set)) {
        }
        return;
    }
    newton_step(set);
    if (active_.empty()) return;
    // The made-up pivot must not stay in the factor, so its row is computed again.
    const Active last = active_.back();
    active_.pop_back();
    add(set, last.position, last.sign);
}

void ActiveSet::update_gradient(const WorkingSet& set) {
    gradient_ = target_;
    for (int k = 0; k < count(); ++k)
        kernels_.add_scaled(-set.x[active_[k].position], rows_[k].data(), gradient_.data(), set.size());
}

double ActiveSet::solve(WorkingSet& set, double tol) {
    const int n = set.size();
    for (auto* vector : {&target_, &excess_, &step_, &cosines_, &sines_}) vector->resize(n);
    source_.gather(set.node, set.members.data(), n, target_.data());
    active_.clear();
    for (int a = 0; a < n; ++a) {
        // The start may hold more members than the matrix has dimensions. Those left out can enter later.
        if (set.x[a] != 0 && add(set, a, std::copysign(1.0, set.x[a])) < 1e-5) active_.pop_back(), set.x[a] = 0;
    }

    for (int steps = 0, refinements = 0;; ++steps) {
        for (int k = count() - 1; k >= 0; --k)
            if (set.x[active_[k].position] == 0) drop(k);
        update_gradient(set);
        double inside = 0, outside = 0;
        int entering = -1;
        for (int a = 0; a < n; ++a) {
            if (!(std::abs(set.x[a]) < 1e12)) return std::numeric_limits<double>::infinity();
            const double violation = set.violation(set.x[a], gradient_[a]);
            if (set.x[a] != 0)
                inside = std::max(inside, violation);
            else if (violation > outside)
                outside = violation, entering = a;
        }
        const double residual = std::max(inside, outside);
        if (residual <= tol || refinements > 8 || steps > 20 * n) return residual;
        // A new member is sure to move the right way only from the minimum over the present ones.
        const bool enters = outside > tol && outside > 16 * inside;
        refinements = enters ? 0 : refinements + 1;
        minimize(set, enters && add(set, entering, std::copysign(1.0, gradient_[entering])) < kSingular);
    }
}

}  // namespace netinterp
