// The sparse coder's inner loops. kernels_body.hpp includes this once for each instruction set.

void gains(const float* products, const float* lengths, float damping, int n, float* out) {
#pragma omp simd
    for (int j = 0; j < n; ++j) {
        const float gain = products[j] * products[j] / (std::abs(lengths[j]) + damping + kMinPivot);
        // As a mask, since compilers will not vectorise a choice that holds a division.
        std::int32_t bits;
        std::memcpy(&bits, &gain, sizeof bits);
        bits &= -static_cast<std::int32_t>((products[j] > 0) & (lengths[j] > kMinPivot));
        std::memcpy(out + j, &bits, sizeof bits);
    }
}

// A few rows at a time: the axis stays in the nearest cache, and the processor can prefetch so few streams.
template <int kRows>
void subtract_rows(const float* rows, const float* weights, int n, float* axis) {
    Vec weight[kRows];
    for (int k = 0; k < kRows; ++k) weight[k] = splat(weights[k]);
    for (int j = 0; j < n; j += kLanes) {
        Vec sum = load(axis + j);
        for (int k = 0; k < kRows; ++k) sum = mul_sub(load(rows + static_cast<std::size_t>(k) * n + j), weight[k], sum);
        store(axis + j, sum);
    }
}

void project_out(float* basis, const float* weights, int count, float scale, float coordinate, int n,
                 float* products, float* lengths) {
    float* axis = basis + static_cast<std::size_t>(count) * n;
    for (int k = 0; k < count;) {
        const int left = count - k, group = left >= 4 ? 4 : left >= 2 ? 2 : 1;
        const auto subtract = group == 4 ? subtract_rows<4> : group == 2 ? subtract_rows<2> : subtract_rows<1>;
        subtract(basis + static_cast<std::size_t>(k) * n, weights + k, n, axis);
        k += group;
    }
    for (int j = 0; j < n; j += kLanes) {
        const Vec value = mul(load(axis + j), splat(scale));
        store(axis + j, value);
        store(products + j, mul_sub(value, splat(coordinate), load(products + j)));
        store(lengths + j, mul_sub(value, value, load(lengths + j)));
    }
}
