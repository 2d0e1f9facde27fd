// Part of kernels_body.hpp: coordinate descent on a working set.

// Lane l of the result is the product of row l with the first n entries of x.
inline Vec row_products(const float* rows, const float* x, int n) {
    Vec sums[kLanes];
    for (Vec& sum : sums) sum = splat(0);
    for (int j = 0; j < n; j += kLanes) {
        const Vec part = load(x + j);
        for (int l = 0; l < kLanes; ++l) sums[l] = mul_add(load(rows + (j + l) * kLanes), part, sums[l]);
    }
    return sum_each(sums);
}

void mirror(float* tile, const float* diagonal) {
    for (int l = 0; l < kLanes; ++l) {
        tile[l * kLanes + l] = diagonal[l];
        for (int m = 0; m < l; ++m) tile[m * kLanes + l] = tile[l * kLanes + m];
    }
}

// Tells the coordinates before `first` the values of the panel that starts there, the nearest first.
inline void pass_back(const float* rows, int first, const float* x, const float* from, float* later) {
    Vec weight[kLanes];
    for (int l = 0; l < kLanes; ++l) weight[l] = splat(x[first + l]);
    for (int j = first - kLanes; j >= 0; j -= kLanes) {
        Vec sums[4] = {load(from + j), splat(0), splat(0), splat(0)};
        for (int l = 0; l < kLanes; ++l)
            sums[l % 4] = mul_sub(load(rows + (j + l) * kLanes), weight[l], sums[l % 4]);
        store(later + j, add(add(sums[0], sums[1]), add(sums[2], sums[3])));
    }
}

// Coordinates that step at the same time. Two converge even if they are twins, because their steps are damped.
constexpr int kGroup = 2;
static_assert(kGroup * kRelaxation < 2);

// Row g is 1 in the lanes of group g.
constexpr auto kGroupLanes = [] {
    std::array<std::array<float, kLanes>, kLanes / kGroup> lanes{};
    for (int l = 0; l < kLanes; ++l) lanes[l / kGroup][l] = 1;
    return lanes;
}();

// New values for one panel's coordinates, a group at a time. `free` is where each would go without the penalty.
inline Vec solve_panel(const float* tile, Vec x, Vec free, Vec inverse, float penalty) {
    const Vec high = mul(splat(penalty), inverse), low = sub(splat(0), high);
    Vec result = splat(0);
#pragma GCC unroll 16
    for (int g = 0; g < kLanes / kGroup; ++g) {
        const Vec pull = max(min(free, high), low), step = sub(sub(free, x), pull);
        result = mul_add(sub(free, pull), load(kGroupLanes[g].data()), result);
        for (int l = g * kGroup; l < (g + 1) * kGroup; ++l)
            free = mul_sub(broadcast(step, l), mul(load(tile + l * kLanes), inverse), free);
    }
    return result;
}

// One sweep of coordinate descent, returning the largest step. It reads one triangle only, and rebuilds every
// gradient from x, so rounding errors do not pile up. Solving a panel is a long chain of dependent operations.
// Going from the last panel to the first lets the processor take the next panel's products in the meantime.
float sweep(const Panels& panels, float penalty) {
    const int n = panels.count * kLanes;
    float* const xs = panels.x;
    const float *rows = panels.lower + static_cast<std::size_t>(n) * (n - kLanes) / 2, *received = panels.target;
    Vec moved = splat(0), earlier = row_products(rows, xs, n);
    for (int first = n - kLanes;; first -= kLanes) {
        const Vec inverse = load(panels.inverse + first), x = load(xs + first);
        const Vec free = mul_add(sub(load(received + first), earlier), inverse, x);
        const Vec solved = solve_panel(rows + first * kLanes, x, free, inverse, penalty);
        store(xs + first, solved);
        moved = max(moved, magnitude(mul(sub(solved, x), load(panels.diagonal + first))));
        if (!first) return largest_lane(moved);
        earlier = row_products(rows - first * kLanes, xs, first);
        pass_back(rows, first, xs, received, panels.later);
        received = panels.later;
        rows -= first * kLanes;
    }
}

#include "kernels_extrapolation.hpp"

bool descend(const Panels& panels, float penalty, float tol, int max_sweeps) {
    if (!panels.count) return true;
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
    constexpr int kRows = 4, kHalf = kLanes / 2;
    for (int a = 0; a < panels.count * kLanes; a += kRows) {
        const int first = a / kLanes * kLanes, stride = first + kLanes;
        const float* rows = panels.lower + static_cast<std::size_t>(first) * stride / 2 + (a - first) * kLanes;
        Wide sums[kRows], weights[kRows];
        for (int k = 0; k < kRows; ++k) sums[k] = Wide{}, weights[k] = splat_wide(x[a + k]);
#pragma GCC unroll 2
        for (int j = 0; j < first; j += kHalf) {
            const Wide part = load(x + j);
            Wide left = load(gradient + j);
            for (int k = 0; k < kRows; ++k) {
                const Wide entry = load_widened(rows + k * kLanes + in_tiles(j, kLanes));
                sums[k] = mul_add(entry, part, sums[k]);
                left = mul_sub(entry, weights[k], left);
            }
            store(gradient + j, left);
        }
        for (int k = 0; k < kRows; ++k) {
            for (int j = first; j < stride; j += kHalf)
                sums[k] = mul_add(load_widened(rows + k * kLanes + in_tiles(j, kLanes)), load(x + j), sums[k]);
            gradient[a + k] -= sum_wide(sums[k]);
        }
    }
}
