#include "column_descent.hpp"

#include <numeric>

namespace netinterp {
namespace {

constexpr int kMostCycles = 300;

double dot(const std::vector<double>& a, const std::vector<double>& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

}  // namespace

void ColumnDescent::clear(Combination& combination) const {
    team_.checkpoint();
    combination.rows.assign(gram_.data.by_row.lines, 0);
    combination.shift = 0;
}

void ColumnDescent::add(Combination& combination, int column, double weight) const {
    double* rows = combination.rows.data();
    const double scale = weight * gram_.data.scale[column];
    gram_.data.by_column.for_each(column, [=](int k, double x) { rows[k] += scale * x; });
    combination.shift += weight * gram_.mean[column];
}

double ColumnDescent::product(const Combination& combination, int column) const {
    double sum = 0;
    gram_.data.by_column.for_each(column, [&](int k, double x) { sum += combination.rows[k] * x; });
    return sum * gram_.data.scale[column] - combination.shift * gram_.mean[column];
}

// Computes the residual afresh, so that no rounding has piled up in it. Returns the objective.
double ColumnDescent::refresh(const WorkingSet& set) {
    clear(residual_);
    set.for_each_term([&](int j, double weight) { add(residual_, j, -weight); });
    double size = 0;
    for (const double x : set.x) size += std::abs(x);
    return (dot(residual_.rows, residual_.rows) - residual_.shift * residual_.shift) / 2 + set.penalty * size;
}

void ColumnDescent::sweep(WorkingSet& set) {
    team_.checkpoint();
    for (int a = 0; a < set.size(); ++a) {
        const int j = set.members[a];
        if (!(gram_.diagonal[j] > 0)) continue;
        const double free = gradient(j) + gram_.diagonal[j] * set.x[a];
        const double x = (free - std::clamp(free, -set.penalty, set.penalty)) / gram_.diagonal[j];
        if (x != set.x[a]) add(residual_, j, set.x[a] - x);
        set.x[a] = x;
    }
}

// Sweeps crawl along nearly collinear columns, and this does not. It moves the non-zero members with their signs
// held, and keeps the longest part of that step which lowers the objective once those that cross zero stop there.
void ColumnDescent::conjugate_gradients(WorkingSet& set, double tol, int max_steps) {
    const int n = set.size();
    const std::vector<double> start = set.x;
    std::vector<double> left(n), step(n), direction(n), pushed(n), scaled(n);
    for (int a = 0; a < n; ++a)
        if (start[a] != 0) left[a] = gradients_[a] - std::copysign(set.penalty, start[a]);
    double energy = 0;
    for (int done = 0; done < max_steps; ++done) {
        if (std::all_of(left.begin(), left.end(), [&](double each) { return std::abs(each) < tol / 2; })) break;
        for (int a = 0; a < n; ++a) scaled[a] = start[a] != 0 ? left[a] / gram_.diagonal[set.members[a]] : 0;
        const double before = energy;
        energy = dot(left, scaled);
        clear(image_);
        for (int a = 0; a < n; ++a) {
            direction[a] = scaled[a] + (done ? energy / before * direction[a] : 0);
            if (start[a] != 0) add(image_, set.members[a], direction[a]);
        }
        for (int a = 0; a < n; ++a) pushed[a] = start[a] != 0 ? product(image_, set.members[a]) : 0;
        const double curvature = dot(direction, pushed), length = energy / curvature;
        if (!(curvature > 1e-12 * energy)) break;  // a null direction
        for (int a = 0; a < n; ++a) step[a] += length * direction[a], left[a] -= length * pushed[a];
    }
    for (double share = 1; share > 1e-4; share /= 3) {
        for (int a = 0; a < n; ++a) {
            const double x = start[a] + share * step[a];
            set.x[a] = x * start[a] > 0 ? x : 0;
        }
        if (refresh(set) <= objective_) return;
    }
    set.x = start;
    refresh(set);
}

double ColumnDescent::solve(WorkingSet& set, double tol) {
    gradients_.resize(set.size());
    refresh(set);
    for (int cycle = 0;; ++cycle) {
        for (int repeat = 0; repeat < 3; ++repeat) sweep(set);
        objective_ = refresh(set);
        double worst = 0;
        for (int a = 0; a < set.size(); ++a) {
            gradients_[a] = gradient(set.members[a]);
            worst = std::max(worst, set.violation(set.x[a], gradients_[a]));
        }
        if (worst <= tol || cycle == kMostCycles) return worst;
        conjugate_gradients(set, tol, std::min(50, 5 + 5 * cycle));
    }
}

}  // namespace netinterp
