#include "sparse_scan.hpp"

namespace netinterp {
namespace {

// Shares of the penalty: the least size of a leader, and the error that leaders may bring into one scan. A larger
// error leaves more columns too close to call, and each of those costs a pass over that column.
constexpr double kLeaderSize = 1.0 / 16, kErrorBudget = 0.2;
constexpr int kAllLeaders = 1 << 24;  // 128 MiB

}  // namespace

SparseScan::SparseScan(const SparseGram& gram, LeaderBoard& board, const std::vector<double>& penalty,
                       const Kernels& kernels, Team& team)
    : gram_(gram),
      data_(gram.data),
      board_(board),
      penalty_(penalty),
      kernels_(kernels),
      team_(team),
      row_length_(static_cast<double>(data_.by_row.starts[data_.by_row.lines]) / data_.by_row.lines),
      most_leaders_(std::min(gram.size() / 16, std::max(64, kAllLeaders / gram.size()))),
      residual_(data_.by_row.lines),
      sums_(gram.size()),
      stored_(gram.packed(), kernels),
      scores_(gram.packed().width()) {
    std::fill_n(residual_.data(), data_.by_row.lines, 0.0);
    std::fill_n(sums_.data(), gram.size(), 0.0);
}

void SparseScan::add_whole(int column, double weight) {
    if (gram_.slot(column) >= 0) return stored_.add(gram_.slot(column), weight);
    shift_ += weight * gram_.mean[column];
    // A row whose sum passes through zero is listed twice, and then weighs nothing the second time.
    std::size_t count = touched_.size();
    touched_.resize(count + data_.by_column.count(column));
    data_.by_column.for_each(column, [&, scale = weight * data_.scale[column]](int k, double x) {
        touched_[count].row = k;
        count += residual_[k] == 0;
        residual_[k] += scale * x;
    });
    touched_.resize(count);
}

void SparseScan::list(const WorkingSet& set, Shortlist& shortlist) {
    for (WeightedRow& each : touched_) each.weight = residual_[each.row], residual_[each.row] = 0;
    if (touched_.size() > 10000) team_.checkpoint();
    scatter(data_.by_row, touched_, sums_.data());
    if (stored_.count()) stored_.write(scores_.data());
    double visits = touched_.size() * row_length_;
    for (const Term& term : led_) {
        const auto weight = static_cast<float>(term.weight);
        for (const auto [j, value] : term.leaders->entries) scores_[j] += weight * value;
        visits += term.leaders->entries.size();
    }
    const bool local =
        !stored_.count() && static_cast<float>(std::abs(shift_) * gram_.largest_mean) < shortlist.floor;
    if (local && 8 * visits < gram_.size()) {
        list_touched(set, shortlist);
    } else {
        if (!touched_.empty())
            kernels_.drain(sums_.data(), data_.scale, gram_.mean.data(), shift_, gram_.size(), scores_.data());
        list_outside(set, scores_.data(), gram_.size(), kernels_, shortlist);
        std::fill(scores_.begin(), scores_.end(), 0.f);
    }
    touched_.clear(), stored_.clear(), led_.clear(), shift_ = 0;
}

// Visits only the columns that received something, when the shift alone cannot lift any other to the floor.
void SparseScan::list_touched(const WorkingSet& set, Shortlist& shortlist) {
    sums_[set.node] = scores_[set.node] = 0;
    for (const int j : set.members) sums_[j] = scores_[j] = 0;
    int count = 0;
    const auto visit = [&, floor = shortlist.floor, whole = !touched_.empty()](int j, double) {
        float score = std::exchange(scores_[j], 0.f);
        if (whole)
            score += static_cast<float>(std::exchange(sums_[j], 0) * data_.scale[j] - shift_ * gram_.mean[j]);
        shortlist.columns[count] = j;
        shortlist.scores[count] = score;
        count += std::abs(score) > floor;
    };
    for (const WeightedRow& each : touched_) data_.by_row.for_each(each.row, visit);
    for (const Term& term : led_)
        for (const auto [j, value] : term.leaders->entries) visit(j, value);
    shortlist.count = count;
}

Leaders SparseScan::find_leaders(int column, Shortlist& scratch) {
    add_whole(column, 1);
    const double error = stored_.error() + gram_.largest[column] * 0x1p-22;
    float low = scratch.floor = static_cast<float>(kLeaderSize * penalty_[column]), high = low;
    list({column, 0, {}, {}}, scratch);
    const int padded = scratch.pad();
    if (scratch.count > most_leaders_) {
        high = kernels_.largest(scratch.scores.data(), padded);
        for (int step = 0; step < 12; ++step) {
            const float middle = (low + high) / 2;
            (kernels_.count_above(scratch.scores.data(), padded, middle) > most_leaders_ ? low : high) = middle;
        }
    }
    std::vector<int> chosen(most_leaders_ + kMaxLanes);
    chosen.resize(kernels_.list_above(scratch.scores.data(), padded, high, chosen.data()));
    Leaders leaders{{}, high + error};
    leaders.entries.reserve(chosen.size());
    for (const int k : chosen) leaders.entries.push_back({scratch.columns[k], scratch.scores[k]});
    return leaders;
}

void SparseScan::scan(const WorkingSet& set, double tol, Shortlist& shortlist) {
    terms_.clear();
    double mass = 0;
    set.for_each_term([&](int j, double weight) {
        mass += std::abs(weight) * gram_.largest[j];
        const double work = gram_.slot(j) >= 0 ? gram_.size() / 8.0 : data_.by_column.count(j) * row_length_;
        const Leaders* leaders =
            work < 2 * most_leaders_ ? nullptr : &board_.of(j, [&] { return find_leaders(j, shortlist); });
        terms_.push_back({j, weight, leaders, leaders ? std::abs(weight) * leaders->rest / (work + 1) : 0});
    });
    std::sort(terms_.begin(), terms_.end(), [](const Term& a, const Term& b) { return a.price < b.price; });
    double error = 0;
    for (const Term& term : terms_) {
        const double added = term.leaders ? std::abs(term.weight) * term.leaders->rest : HUGE_VAL;
        if (error + added <= kErrorBudget * set.penalty)
            error += added, led_.push_back(term);
        else
            add_whole(term.column, term.weight);
    }
    // Each term of leaders is rounded to float32, and so is the sum of the others.
    shortlist.open(set.penalty, tol, error + stored_.error() + mass * (led_.size() + 4) * 0x1p-23);
    list(set, shortlist);
}

}  // namespace netinterp
