// The kernels of kernels.hpp. Each kernels_*.cpp includes this in an unnamed namespace, after defining kName,
// kLanes and the operations on Vec and on Wide, which holds half as many doubles.
// Loops that compilers vectorise well are plain C++.

inline Vec magnitude(Vec a) { return max(a, sub(splat(0), a)); }

RowSummary summarize(const float* row, const float* u, const float* v, int n) {
    Vec high = splat(0), low = high, dot_u = high, dot_v = high;
    for (int j = 0; j < n; j += kLanes) {
        const Vec entry = load(row + j);
        high = max(high, entry);
        low = min(low, entry);
        dot_u = mul_add(entry, load(u + j), dot_u);
        dot_v = mul_add(entry, load(v + j), dot_v);
    }
    float lanes[3][kLanes];
    store(lanes[0], max(high, sub(splat(0), low)));
    store(lanes[1], dot_u);
    store(lanes[2], dot_v);
    RowSummary summary{0, 0, 0};
    for (int l = 0; l < kLanes; ++l) {
        summary.largest = std::max(summary.largest, lanes[0][l]);
        summary.dot_u += lanes[1][l];
        summary.dot_v += lanes[2][l];
    }
    return summary;
}

void pack(const float* row, float scale, int half, std::int32_t* words) {
#pragma omp simd
    for (int j = 0; j < half; ++j) {
        // The offset turns truncation into rounding. The high half is read with the low half still below it,
        // which saves a mask in combine(), so it is rounded with that in mind.
        const int low = static_cast<int>(row[j] * scale + 32768.5f) - 32768;
        const int high = static_cast<int>(row[j + half] * scale - low * (1.f / 65536) + 32768.5f) - 32768;
        words[j] = high * 65536 + low;
    }
}

// Several rows at once, so that the sums go through memory once for all of them.
template <int kRows>
void add_rows(const std::int32_t* const* rows, const float* weights, int half, bool first, float* out) {
    Vec weight[kRows];
    const std::int32_t* row[kRows];
    for (int k = 0; k < kRows; ++k) weight[k] = splat(weights[k]), row[k] = rows[k];
    for (int j = 0; j < half; j += kLanes) {
        Vec low = first ? splat(0) : load(out + j), high = first ? splat(0) : load(out + half + j);
        for (int k = 0; k < kRows; ++k) {
            low = mul_add(load_low(row[k] + j), weight[k], low);
            high = mul_add(load_high(row[k] + j), weight[k], high);
        }
        store(out + j, low);
        store(out + half + j, high);
    }
}

void combine(const std::int32_t* const* rows, const float* weights, int count, int half, float* out) {
    for (int k = 0; k < count;) {
        const int left = count - k, group = left >= 8 ? 8 : left >= 4 ? 4 : left >= 2 ? 2 : 1;
        const auto add = group == 8   ? add_rows<8>
                         : group == 4 ? add_rows<4>
                         : group == 2 ? add_rows<2>
                                      : add_rows<1>;
        add(rows + k, weights + k, half, k == 0, out);
        k += group;
    }
}

void drain(double* sums, const double* scale, const double* mean, double shift, int n, float* out) {
#pragma omp simd
    for (int j = 0; j < n; ++j) {
        out[j] += static_cast<float>(sums[j] * scale[j] - shift * mean[j]);
        sums[j] = 0;
    }
}

float largest_lane(Vec values) {
    float lanes[kLanes], best = 0;
    store(lanes, values);
    for (const float value : lanes) best = std::max(best, value);
    return best;
}

float largest(const float* values, int n) {
    Vec best = splat(0);
    for (int j = 0; j < n; j += kLanes) best = max(best, magnitude(load(values + j)));
    return largest_lane(best);
}

int count_above(const float* values, int n, float threshold) {
    int count = 0;
#pragma omp simd reduction(+ : count)
    for (int j = 0; j < n; ++j) count += std::abs(values[j]) > threshold;
    return count;
}

int list_above(const float* values, int n, float threshold, int* indices) {
    int count = 0;
    for (int j = 0; j < n; j += kLanes)
        count += list_lanes(magnitude(load(values + j)), splat(threshold), j, indices + count);
    return count;
}

#include "kernels_descent.hpp"
#include "kernels_pursuit.hpp"

double dot(const double* a, const double* b, int n) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int j = 0; j < n; ++j) sum += a[j] * b[j];
    return sum;
}

void add_scaled(double scale, const double* from, double* to, int n) {
#pragma omp simd
    for (int j = 0; j < n; ++j) to[j] += scale * from[j];
}

constexpr Kernels kTable{kName,      kLanes, summarize, pack,             combine, drain,      largest, count_above,
                         list_above, mirror, descend,   subtract_product, dot,     add_scaled, gains,   project_out};
