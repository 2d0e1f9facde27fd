#include "sparse_source.hpp"

namespace netinterp {
namespace {

// Past either, a working set is solved on its columns. They keep a thread's scratch space to a few hundred MiB.
constexpr std::size_t kMostAdmitted = 3072, kMostLinks = 1 << 23;
static_assert(kMostAdmitted < 1 << Chains::kPlaceBits);

}  // namespace

SparseSource::SparseSource(const SparseGram& gram, LeaderBoard& board, const std::vector<double>& penalty,
                           const Kernels& kernels, Team& team)
    : Source(gram.diagonal.data(), gram.largest.data()),
      gram_(gram),
      data_(gram.data),
      places_(gram.size(), -1),
      chains_(data_.by_column),
      scan_(gram, board, penalty, kernels, team),
      column_descent_(gram, team) {}

void SparseSource::start(int) {
    for (const int column : admitted_) places_[column] = -1;
    admitted_.clear();
    stored_places_.clear();
    triangle_.clear();
    chains_.clear();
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
        chains_.add(column, data_.scale[column], place, row);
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
    double sum = 0;
    if (const int slot = gram_.slot(column); slot >= 0) {
        set.for_each_term([&](int j, double weight) { sum += weight * gram_.stored(slot)[j]; });
        return sum;
    }
    if (weights_.empty()) {
        admit(set.node);  // the members were admitted when they were solved for
        weights_.resize(admitted_.size());
        set.for_each_term([&](int j, double weight) { weights_[places_[j]] = weight; });
        shift_ = 0;
        set.for_each_term([&](int j, double weight) { shift_ += gram_.slot(j) < 0 ? weight * gram_.mean[j] : 0; });
    }
    sum = chains_.product(column, weights_.data()) * data_.scale[column] - shift_ * gram_.mean[column];
    for (const int b : stored_places_)
        if (weights_[b] != 0) sum += weights_[b] * gram_.stored(gram_.slot(admitted_[b]))[column];
    return sum;
}

std::optional<double> SparseSource::solve_if_large(WorkingSet& set, double tol) {
    std::size_t admitted = admitted_.size(), more = 0;
    const auto expect = [&](int j) {
        if (places_[j] < 0) ++admitted, more += gram_.slot(j) < 0 ? data_.by_column.count(j) : 0;
    };
    expect(set.node);
    for (const int j : set.members) expect(j);
    large_ = large_ || admitted > kMostAdmitted || chains_.size() + more > kMostLinks;
    if (!large_) {
        chains_.reserve(more);
        return std::nullopt;
    }
    return column_descent_.solve(set, tol);
}

void SparseSource::scan(const WorkingSet& set, double tol, Shortlist& shortlist) {
    weights_.clear();
    scan_.scan(set, tol, shortlist);
}

}  // namespace netinterp
