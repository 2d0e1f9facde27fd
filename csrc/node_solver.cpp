#include "node_solver.hpp"

#include <bitset>
#include <limits>

namespace netinterp {
namespace {

constexpr double kUnknown = std::numeric_limits<double>::infinity();
constexpr int kPruningRounds = 30;  // after these the working set only grows, which rules out cycles

int lowest_bit(std::uint64_t word) {
#ifdef __GNUC__
    return __builtin_ctzll(word);
#else
    return static_cast<int>(std::bitset<64>((word - 1) & ~word).count());
#endif
}

}  // namespace

NodeSolver::NodeSolver(const Problem& problem, Source& source, const Kernels& kernels, Team& team)
    : problem_(problem),
      source_(source),
      kernels_(kernels),
      team_(team),
      descent_(source, kernels),
      active_set_(source, kernels, team),
      shortlist_(static_cast<int>(problem.penalty.size())),
      kept_(shortlist_.columns.size()),
      marks_(problem.penalty.size() / 64 + 1) {}

void NodeSolver::start(int node) {
    source_.start(node);
    set_.node = node;
    set_.penalty = problem_.penalty[node];
    set_.members.clear();
    set_.x.clear();
    descent_.clear();
    exact_ = unbounded_ = false;
    if (problem_.start.empty()) return;
    for (const Entry entry : problem_.start[node].entries) {
        set_.members.push_back(entry.column);
        set_.x.push_back(entry.value);
    }
}

void NodeSolver::scan() {
    source_.scan(set_, problem_.tol, shortlist_);
    top_score_ = std::max(shortlist_.floor, kernels_.largest(shortlist_.scores.data(), shortlist_.pad()));
}

// A bound on the KKT residual outside the working set. Scores too close to call are recomputed exactly, and
// if some are real violators, they join the working set with the near misses.
double NodeSolver::certify_outside() {
    const double limit = set_.penalty + problem_.tol, bound = top_score_ + shortlist_.error;
    if (bound <= limit) return bound - set_.penalty;
    double worst = problem_.tol;  // holds for every score that is not recomputed
    int count = 0;
    for (int k = 0; k < shortlist_.count; ++k) {
        if (std::abs(shortlist_.scores[k]) + shortlist_.error <= limit) continue;
        const double violation = set_.violation(0, source_.gradient(set_, shortlist_.columns[k]));
        if (violation > -0.05 * set_.penalty) kept_[count++] = shortlist_.columns[k];
        worst = std::max(worst, violation + problem_.tol / 2);  // the other half covers rounding and asymmetry
    }
    if (worst <= problem_.tol) return worst;
    set_.members.insert(set_.members.end(), kept_.begin(), kept_.begin() + count);
    set_.x.resize(set_.members.size());
    return worst;
}

// Drops the members at zero, if there are enough of them to pay for the copy.
void NodeSolver::prune() {
    int n = 0;
    for (int a = 0; a < set_.size(); ++a) kept_[n] = a, n += set_.x[a] != 0;
    if (n > 0.7 * set_.size() || n == set_.size()) return;
    if (!exact_) descent_.keep(kept_.data(), n);
    for (int a = 0; a < n; ++a) set_.members[a] = set_.members[kept_[a]], set_.x[a] = set_.x[kept_[a]];
    set_.members.resize(n);
    set_.x.resize(n);
}

// Takes in the best of the shortlist, and returns how many scores exceed the penalty. Near misses come in too:
// they are the likeliest violators of the next round.
int NodeSolver::grow() {
    const float* scores = shortlist_.scores.data();
    const int count = shortlist_.count, padded = round_up(count, kMaxLanes), n = set_.size();
    // Bisection on vectorised counts is far cheaper than a sort. It stops once the room is mostly filled.
    const int room = round_up(n + source_.room(n), kMaxLanes) - n;
    float threshold = static_cast<float>(0.95 * set_.penalty), high = top_score_;
    for (int step = 0, above = count; above > room && step < 24; ++step) {
        const float middle = std::min((threshold + high) / 2, std::nextafter(top_score_, 0.f));
        const int there = kernels_.count_above(scores, padded, middle);
        if (4 * there >= 3 * room)
            threshold = middle, above = there;
        else
            high = middle;
    }
    const int chosen = std::min(room, kernels_.list_above(scores, padded, threshold, kept_.data()));
    for (int k = 0; k < chosen; ++k) set_.members.push_back(shortlist_.columns[kept_[k]]);
    set_.x.resize(set_.members.size());
    return kernels_.count_above(scores, padded, static_cast<float>(set_.penalty));
}

// Solves on the working set, roughly or else to the tolerance. Returns the KKT residual within it, if known.
double NodeSolver::improve(double rough_accuracy) {
    const double tol = problem_.tol;
    if (const auto residual = source_.solve_if_large(set_, std::max(rough_accuracy, tol / 2))) {
        exact_ = true;
        return rough_accuracy > tol ? kUnknown : *residual;
    }
    if (!exact_ && rough_accuracy > tol) {
        if (descent_.solve(set_, rough_accuracy)) return kUnknown;
    } else if (!exact_) {
        for (double goal = 0.7 * tol; goal > tol / 20 && descent_.solve(set_, goal); goal /= 3)
            if (const double residual = descent_.residual(set_); residual <= tol) return residual;
    }
    exact_ = true;
    const double residual = active_set_.solve(set_, tol / 2);
    unbounded_ = residual == kUnknown;
    return residual;
}

Row NodeSolver::finish(double residual) {
    // Marking the columns and listing the marks is quicker than sorting them.
    int n = 0;
    for (int a = 0; a < set_.size(); ++a) {
        const int j = set_.members[a], used = set_.x[a] != 0;
        marks_[j / 64] |= static_cast<std::uint64_t>(used) << j % 64;
        kept_[j] = a;
        n += used;
    }
    Row row{std::vector<Entry>(n), std::max(residual, 0.0)};
    for (int word = 0, k = 0; k < n; ++word) {
        for (; marks_[word]; marks_[word] &= marks_[word] - 1) {
            const int j = 64 * word + lowest_bit(marks_[word]);
            row.entries[k++] = {j, set_.x[kept_[j]]};
        }
    }
    return row;
}

Row NodeSolver::solve(int node) {
    start(node);
    const double tol = problem_.tol, penalty = set_.penalty;
    double inside = set_.size() ? improve(0.02 * penalty) : 0;  // the KKT residual within the working set
    for (int round = 0;; ++round) {
        if (unbounded_) return {{}, kUnknown};
        if (set_.size() > 256) team_.checkpoint();
        scan();
        const double worst = top_score_ - penalty;
        const bool last = round == problem_.max_iter;
        double rough_accuracy = 0;
        if (worst > tol + shortlist_.error && !last) {
            if (round < kPruningRounds) prune();
            const int before = set_.size();
            const int violators = grow();
            const bool settling = violators <= source_.settled(before);
            if (!settling && round + 1 < problem_.max_iter) rough_accuracy = 0.1 * worst;
        } else if (inside != kUnknown || last) {
            const int before = set_.size();
            const double outside = certify_outside();
            if (set_.size() == before || last) return finish(std::max(inside, outside));
        }
        inside = improve(rough_accuracy);
    }
}

}  // namespace netinterp
