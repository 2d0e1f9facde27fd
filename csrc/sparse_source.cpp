#include "sparse_source.hpp"

#include <stdexcept>

namespace netinterp {
namespace {

// Past either, a working set is solved on its columns. They keep a thread's scratch space to a few hundred MiB.
constexpr std::size_t kMostAdmitted = 3072, kMostLinks = 1 << 23;

}  // namespace

SparseSource::SparseSource(const SparseGram& gram, const Kernels& kernels, Team& team)
    : Source(gram.diagonal.data(), gram.largest.data()),
      gram_(gram),
      data_(gram.data),
      kernels_(kernels),
      team_(team),
      places_(gram.size(), -1),
      heads_(data_.by_row.lines),
      stored_sum_(gram.packed(), kernels),
      residual_(data_.by_row.lines),
      sums_(gram.size()),
      scores_(gram.packed().width()),
      column_descent_(gram, team) {
    std::fill_n(heads_.data(), data_.by_row.lines, 0);
    std::fill_n(residual_.data(), data_.by_row.lines, 0.0);
    std::fill_n(sums_.data(), gram.size(), 0.0);
}

void SparseSource::start(int) {
    for (const int column : admitted_) places_[column] = -1;
    for (const int row : chained_rows_) heads_[row] = 0;
    admitted_.clear();
    stored_places_.clear();
    chained_rows_.clear();
    triangle_.clear();
    links_.resize(1);
    large_ = false;
}

// The column's place, after computing its entries of R with every column admitted before it.
int SparseSource::admit(int column) {
    if (places_[column] >= 0) return places_[column];
    const int place = places_[column] = static_cast<int>(admitted_.size());
    admitted_.push_back(column);
    triangle_.resize(triangle_.size() + place + 1);
    double* row = &triangle_.back() - place;
    if (const int slot = gram_.slot(column); slot >= 0) {
        const double* stored = gram_.stored(slot);
        for (int b = 0; b < place; ++b) row[b] = stored[admitted_[b]];
        stored_places_.push_back(place);
    } else {
        if (links_.size() + data_.by_column.count(column) > UINT32_MAX)
            throw std::length_error("The columns are too full for the sparse solver. Pass a dense array.");
        // The heads are swapped in a loop of their own, in which the cache misses overlap.
        const std::size_t first = links_.size();
        links_.resize(first + data_.by_column.count(column));
        auto next = static_cast<std::uint32_t>(first);
        data_.by_column.for_each(column, [&, scale = data_.scale[column]](int k, double x) {
            links_[next] = {x * scale, heads_[k], place};
            heads_[k] = next++;
        });
        const int* rows = data_.by_column.indices + data_.by_column.starts[column];
        chained_rows_.insert(chained_rows_.end(), rows, rows + (next - first));
        for (std::size_t own = first; own < next; ++own) {
            const double value = links_[own].value;
            for (auto other = links_[own].next; other; other = links_[other].next)
                row[links_[other].place] += value * links_[other].value;
        }
        const double mean = gram_.mean[column];
        for (int b = 0; b < place; ++b) row[b] -= mean * gram_.mean[admitted_[b]];
        for (const int b : stored_places_) row[b] = gram_.stored(gram_.slot(admitted_[b]))[column];
    }
    row[place] = diagonal(column);
    return place;
}

template <class T>
void SparseSource::read(int i, const int* columns, int count, T* out) {
    for (int k = 0; k < count; ++k)
        if (places_[columns[k]] < 0) admit(columns[k]);
    const std::size_t a = admit(i);
    for (int k = 0; k < count; ++k) {
        const std::size_t b = places_[columns[k]], high = std::max(a, b);
        out[k] = static_cast<T>(triangle_[high * (high + 1) / 2 + std::min(a, b)]);
    }
}

double SparseSource::gradient(const WorkingSet& set, int column) {
    if (large_) return column_descent_.gradient(column);
    entries_.resize(set.size() + 1);
    read(column, set.members.data(), set.size(), entries_.data());
    read(column, &set.node, 1, &entries_.back());
    return entries_.back() - kernels_.dot(entries_.data(), set.x.data(), set.size());
}

std::optional<double> SparseSource::solve_if_large(WorkingSet& set, double tol) {
    std::size_t admitted = admitted_.size(), links = links_.size();
    for (const int j : set.members)
        if (places_[j] < 0) ++admitted, links += gram_.slot(j) < 0 ? data_.by_column.count(j) : 0;
    large_ = large_ || admitted > kMostAdmitted || links > kMostLinks;
    if (!large_) return std::nullopt;
    return column_descent_.solve(set, tol);
}

// The gradient is Z'r - shift * mean for the residual r, plus the stored rows of frequent members.
void SparseSource::scan(const WorkingSet& set, double tol, Shortlist& shortlist) {
    stored_sum_.clear();
    touched_.clear();
    double shift = 0, mass = 0;
    set.for_each_term([&](int j, double weight) {
        mass += std::abs(weight) * largest(j);
        if (gram_.slot(j) >= 0) return stored_sum_.add(gram_.slot(j), weight);
        shift += weight * gram_.mean[j];
        data_.by_column.for_each(j, [&, scale = weight * data_.scale[j]](int k, double x) {
            // A row whose sum passes through zero is listed twice, and then weighs nothing the second time.
            if (residual_[k] == 0) touched_.push_back({k, 0});
            residual_[k] += scale * x;
        });
    });
    for (WeightedRow& each : touched_) each.weight = residual_[each.row], residual_[each.row] = 0;
    if (touched_.size() > 10000) team_.checkpoint();
    scatter(data_.by_row, touched_, sums_.data());

    // The sums are float64, and are rounded to float32 twice.
    shortlist.open(set.penalty, tol, stored_sum_.error() + mass * 0x1p-22);
    const double entries = static_cast<double>(touched_.size()) * data_.by_row.starts[data_.by_row.lines];
    const bool few = 8 * entries < static_cast<double>(gram_.size()) * data_.by_row.lines;
    if (few && !stored_sum_.count() && static_cast<float>(std::abs(shift) * gram_.largest_mean) < shortlist.floor)
        return list_touched(set, shift, shortlist);
    stored_sum_.write(scores_.data());
    kernels_.drain(sums_.data(), data_.scale, gram_.mean.data(), shift, gram_.size(), scores_.data());
    list_outside(set, scores_.data(), gram_.size(), kernels_, shortlist);
}

// Visits only the columns that the touched rows hold, when the shift alone cannot lift any other to the floor.
void SparseSource::list_touched(const WorkingSet& set, double shift, Shortlist& shortlist) {
    sums_[set.node] = 0;
    for (const int j : set.members) sums_[j] = 0;
    shortlist.count = 0;
    for (const WeightedRow& each : touched_) {
        data_.by_row.for_each(each.row, [&](int j, double) {
            const auto score = static_cast<float>(std::abs(sums_[j] * data_.scale[j] - shift * gram_.mean[j]));
            sums_[j] = 0;
            shortlist.columns[shortlist.count] = j;
            shortlist.scores[shortlist.count] = score;
            shortlist.count += score > shortlist.floor;
        });
    }
}

}  // namespace netinterp
