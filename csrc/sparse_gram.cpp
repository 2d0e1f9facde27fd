#include "sparse_gram.hpp"

#include <numeric>

namespace netinterp {
namespace {

constexpr std::size_t kStoredBytes = std::size_t{1} << 29;

// The columns whose rows of R take longer to compute than to read: a quarter at most, within the budget.
std::vector<int> frequent_columns(const Compressed& columns) {
    const int p = columns.lines;
    const double row_length = static_cast<double>(columns.starts[p]) / columns.length;
    std::vector<int> chosen;
    for (int j = 0; j < p; ++j)
        if (2 * columns.count(j) * row_length >= p) chosen.push_back(j);
    std::stable_sort(chosen.begin(), chosen.end(),
                     [&](int a, int b) { return columns.count(a) > columns.count(b); });
    const std::size_t affordable = kStoredBytes / (sizeof(double) + sizeof(std::int16_t)) / std::max(p, 1);
    chosen.resize(std::min({chosen.size(), affordable, static_cast<std::size_t>(p / 4)}));
    return chosen;
}

}  // namespace

void scatter(const Compressed& rows, const std::vector<WeightedRow>& chosen, double* sums) {
    const std::size_t count = chosen.size();
    for (std::size_t k = 0; k < count; ++k) {
        if (k + 16 < count) prefetch(rows.starts + chosen[k + 16].row);
        if (k + 8 < count) rows.fetch(chosen[k + 8].row);
        rows.for_each(chosen[k].row, [=, weight = chosen[k].weight](int j, double x) { sums[j] += weight * x; });
    }
}

void describe(const Compressed& columns, double* means, double* deviations) {
    const double n = columns.length;
    for (int j = 0; j < columns.lines; ++j) {
        double sum = 0;
        columns.for_each(j, [&](int, double x) { sum += x; });
        const double mean = sum / n;
        double squares = (n - columns.count(j)) * mean * mean;
        columns.for_each(j, [&](int, double x) { squares += (x - mean) * (x - mean); });
        means[j] = mean;
        deviations[j] = std::sqrt(squares / n);
    }
}

SparseGram::SparseGram(const SparseRows& data, const Kernels& kernels, Team& team)
    : data(data),
      mean(size()),
      diagonal(size()),
      largest(size()),
      frequent_(frequent_columns(data.by_column)),
      slots_(size(), -1),
      exact_(frequent_.size() * size()),
      packed_(static_cast<int>(frequent_.size()), size()) {
    const int p = size(), n_frequent = static_cast<int>(frequent_.size());
    const double root = std::sqrt(data.by_row.lines);
    double widest = 0;
    for (int j = 0; j < p; ++j) {
        mean[j] = data.mean[j] * data.scale[j] * root;
        diagonal[j] = std::pow(data.deviation[j] * data.scale[j] * root, 2);
        largest_mean = std::max(largest_mean, std::abs(mean[j]));
        widest = std::max(widest, diagonal[j]);
    }
    for (int j = 0; j < p; ++j) largest[j] = static_cast<float>(std::sqrt(diagonal[j] * widest));  // Cauchy-Schwarz
    for (int slot = 0; slot < n_frequent; ++slot) slots_[frequent_[slot]] = slot;

    team.run(n_frequent, [&] {
        return [&, rows = std::vector<WeightedRow>(), entries = Aligned<float>(packed_.width())](int slot) mutable {
            const int i = frequent_[slot];
            double* row = exact_.data() + static_cast<std::size_t>(slot) * p;
            std::fill_n(row, p, 0.0);
            rows.clear();
            data.by_column.for_each(i, [&](int k, double x) { rows.push_back({k, x * data.scale[i]}); });
            scatter(data.by_row, rows, row);
            for (int j = 0; j < p; ++j) {
                row[j] = row[j] * data.scale[j] - mean[i] * mean[j];
                entries[j] = static_cast<float>(row[j]);
            }
            entries[i] = 0;
            packed_.store(slot, entries.data(), kernels.largest(entries.data(), packed_.width()), kernels);
        };
    });
}

}  // namespace netinterp
