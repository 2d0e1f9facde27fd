// The kernels of kernels.hpp. Each kernels_*.cpp includes this in an unnamed namespace, after defining kName,
// kLanes and the operations on Vec. Loops that compilers vectorise well are plain C++.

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
    for (int j = 0; j < n; ++j) count += values[j] > threshold;
    return count;
}

int list_above(const float* values, int n, float threshold, int* indices) {
    int count = 0;
    for (int j = 0; j < n; j += kLanes)
        count += list_lanes(magnitude(load(values + j)), splat(threshold), j, indices + count);
    return count;
}

// Lane l of the result is the product of row l with the first n entries of x.
Vec row_products(const float* rows, int stride, const float* x, int n) {
    Vec sums[kLanes];
    for (Vec& sum : sums) sum = splat(0);
    for (int j = 0; j < n; j += kLanes) {
        const Vec part = load(x + j);
        for (int l = 0; l < kLanes; ++l) sums[l] = mul_add(load(rows + l * stride + j), part, sums[l]);
    }
    return sum_each(sums);
}

// Tells the coordinates up to `first + kLanes` the values of the panel that starts at `first`.
void pass_back(const float* rows, int first, const float* x, float* later) {
    const int stride = first + kLanes;
    Vec weight[kLanes];
    for (int l = 0; l < kLanes; ++l) weight[l] = splat(x[first + l]);
    store(later + first, splat(0));
    for (int j = first; j >= 0; j -= kLanes) {
        Vec even = load(later + j), odd = splat(0);
        for (int l = 0; l < kLanes; l += 2) {
            even = mul_add(load(rows + l * stride + j), weight[l], even);
            odd = mul_add(load(rows + (l + 1) * stride + j), weight[l + 1], odd);
        }
        store(later + j, add(even, odd));
    }
}

// One sweep of cyclic coordinate descent, returning the largest step. It reads one triangle only, and rebuilds
// every gradient from x, so rounding errors do not pile up. A panel's coordinates are solved in registers.
float sweep(const Panels& panels, float penalty) {
    const float* rows = panels.lower;
    Vec moved = splat(0);
    for (int first = 0; first < panels.count * kLanes; first += kLanes) {
        const Vec inverse = load(panels.inverse + first);
        const Vec high = mul(splat(penalty), inverse), low = sub(splat(0), high);
        const Vec earlier = row_products(rows, first + kLanes, panels.x, first);
        Vec free = mul(sub(sub(load(panels.target + first), load(panels.later + first)), earlier), inverse);
        free = mul_add(splat(1 - kRelaxation), load(panels.x + first), free);
        Vec shrunk = sub(free, max(min(free, high), low));
        for (int l = 0; l + 1 < kLanes; ++l) {
            free = mul_sub(broadcast(shrunk, l), load(panels.corners + (first + l) * kLanes), free);
            shrunk = sub(free, max(min(free, high), low));
        }
        const Vec step = mul(sub(shrunk, load(panels.x + first)), load(panels.diagonal + first));
        moved = max(moved, max(step, sub(splat(0), step)));
        store(panels.x + first, shrunk);
        pass_back(rows, first, panels.x, panels.later);
        rows += (first + kLanes) * kLanes;
    }
    return largest_lane(moved);
}

#include "kernels_extrapolation.hpp"

bool descend(const Panels& panels, float penalty, float tol, int max_sweeps) {
    const float* rows = panels.lower;
    for (int first = 0; first < panels.count * kLanes; first += kLanes) {
        pass_back(rows, first, panels.x, panels.later);
        rows += (first + kLanes) * kLanes;
    }
    constexpr int kWindow = 8;
    float before = 0;
    Extrapolation extrapolation(panels);
    for (int done = 0; done < max_sweeps; ++done) {
        if (done) extrapolation.before_sweep();
        const float step = sweep(panels, penalty);
        if (step <= tol) return true;
        if (done) extrapolation.after_sweep();
        if (done % kWindow != 2) continue;
        // Give up at once if the recent rate would take far too long.
        const float windows_left = static_cast<float>(2 * (max_sweeps - done)) / kWindow;
        if (done > kWindow && step * std::pow(step / before, windows_left) > tol) break;
        before = step;
    }
    return false;
}

void subtract_product(const Panels& panels, const double* x, double* gradient) {
    const float* row = panels.lower;
    for (int a = 0; a < panels.count * kLanes; a += 2) {
        const int n = round_up(a + 1, kLanes);
        const double weight = x[a], next_weight = x[a + 1];
        double sum = 0, next_sum = 0;
#pragma omp simd reduction(+ : sum, next_sum)
        for (int j = 0; j < n; ++j) {
            const double entry = row[j], next_entry = row[n + j];
            sum += entry * x[j];
            next_sum += next_entry * x[j];
            gradient[j] -= entry * weight + next_entry * next_weight;
        }
        gradient[a] -= sum;
        gradient[a + 1] -= next_sum;
        row += 2 * n;
    }
}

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

constexpr Kernels kTable{kName,       kLanes,     summarize, pack,             combine, drain,     largest,
                         count_above, list_above, descend,   subtract_product, dot,     add_scaled};
