// The inner loops, compiled once for each instruction set and chosen at run time.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <new>
#include <vector>

#if defined(__x86_64__) && defined(__GNUC__) && !defined(_WIN32)
#define NETINTERP_X86 1
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // false alarms in GCC 12's own header
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace netinterp {

constexpr int kMaxLanes = 16;
// Coordinates take this share of their full step. A factor common to many neurons makes full steps overshoot.
constexpr float kRelaxation = 0.75f;
constexpr int kDepth = 4;         // sweeps that one extrapolation combines
constexpr float kLevels = 32000;  // a row's largest entry in 16 bits, with room for rounding
constexpr float kMinPivot = 1e-3f;  // With less of its squared length left, a direction is a mixture of the chosen.

constexpr int round_up(int n, int multiple) { return (n + multiple - 1) / multiple * multiple; }

// Storage on cache-line boundaries: a vector load that straddles two lines costs double.
template <class T>
struct LineAllocator {
    using value_type = T;
    LineAllocator() = default;
    template <class U>
    LineAllocator(const LineAllocator<U>&) {}
    T* allocate(std::size_t n) { return static_cast<T*>(::operator new(n * sizeof(T), std::align_val_t(64))); }
    void deallocate(T* data, std::size_t) { ::operator delete(data, std::align_val_t(64)); }
    bool operator==(const LineAllocator&) const { return true; }
    bool operator!=(const LineAllocator&) const { return false; }
};
template <class T>
using Aligned = std::vector<T, LineAllocator<T>>;

template <class Vector>
void at_least(Vector& vector, std::size_t size) {
    if (vector.size() < size) vector.resize(size);
}

struct RowSummary {
    float largest, dot_u, dot_v;
};

// Where an entry lies in a row of tiles, counted from that row's first entry.
constexpr std::size_t in_tiles(int column, int lanes) {
    return static_cast<std::size_t>(column & -lanes) * lanes + (column & (lanes - 1));
}

// A lasso on a working set, in panels of `lanes` coordinates. Everything is padded with zeros.
struct Panels {
    int count;
    const float* lower;  // the square tiles on and below the diagonal, panel after panel; each is row-major
    const float* diagonal;
    const float* inverse;  // kRelaxation / diagonal
    const float* target;
    float* x;
    float* later;    // scratch: what each coordinate receives from those after it
    float* history;  // scratch: 2 * kDepth vectors
};

struct Kernels {
    const char* name;
    int lanes;
    RowSummary (*summarize)(const float* row, const float* u, const float* v, int n);
    // Word j holds entries j and j + half, times scale, as 16-bit integers.
    void (*pack)(const float* row, float scale, int half, std::int32_t* words);
    // out = the sum of weights[k] * rows[k], with entries read as 65536 times their 16-bit value.
    void (*combine)(const std::int32_t* const* rows, const float* weights, int count, int half, float* out);
    // out += sums * scale - shift * mean, and the sums return to zero.
    void (*drain)(double* sums, const double* scale, const double* mean, double shift, int n, float* out);
    // These three go by absolute value.
    float (*largest)(const float* values, int n);
    int (*count_above)(const float* values, int n, float threshold);
    int (*list_above)(const float* values, int n, float threshold, int* indices);
    // Completes a symmetric tile from its strict lower triangle and its diagonal.
    void (*mirror)(float* tile, const float* diagonal);
    // Sweeps until no coordinate's step exceeds tol (as a gradient). False if max_sweeps were too few.
    bool (*descend)(const Panels& panels, float penalty, float tol, int max_sweeps);
    // gradient -= matrix * x, in float64.
    void (*subtract_product)(const Panels& panels, const double* x, double* gradient);
    double (*dot)(const double* a, const double* b, int n);
    void (*add_scaled)(double scale, const double* from, double* to, int n);
    // The gains of coder.hpp. A direction whose product is not positive, or that has no length left, gains 0.
    void (*gains)(const float* products, const float* lengths, float damping, int n, float* out);
    // Makes row `count` of the basis orthogonal to those before it, and takes that axis out of products and lengths.
    void (*project_out)(float* basis, const float* weights, int count, float scale, float coordinate, int n,
                        float* products, float* lengths);
};

extern const Kernels generic_kernels, avx2_kernels, avx512_kernels;

// The paths that this processor can run, fastest first.
std::vector<const Kernels*> available_kernels();

}  // namespace netinterp
