#include "kernels.hpp"
#ifdef NETINTERP_X86

// After the includes, so that no inline function that other files share is compiled for this target.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

namespace netinterp {
namespace {

constexpr const char* kName = "avx2";
constexpr int kLanes = 8;
using Vec = __m256;

inline Vec splat(float value) { return _mm256_set1_ps(value); }
inline Vec load(const float* from) { return _mm256_loadu_ps(from); }
inline void store(float* to, Vec a) { _mm256_storeu_ps(to, a); }
inline Vec add(Vec a, Vec b) { return _mm256_add_ps(a, b); }
inline Vec sub(Vec a, Vec b) { return _mm256_sub_ps(a, b); }
inline Vec mul(Vec a, Vec b) { return _mm256_mul_ps(a, b); }
inline Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec mul_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec mul_sub(Vec a, Vec b, Vec c) { return _mm256_fnmadd_ps(a, b, c); }
inline Vec broadcast(Vec a, int l) { return _mm256_permutevar8x32_ps(a, _mm256_set1_epi32(l)); }
inline __m256i load_words(const std::int32_t* words) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(words));
}
inline Vec load_high(const std::int32_t* words) { return _mm256_cvtepi32_ps(load_words(words)); }
inline Vec load_low(const std::int32_t* words) {
    return _mm256_cvtepi32_ps(_mm256_slli_epi32(load_words(words), 16));
}
inline Vec add_fours(const Vec* v) {
    return _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
}
inline Vec sum_each(const Vec* v) {
    const Vec a = add_fours(v), b = add_fours(v + 4);
    return add(_mm256_permute2f128_ps(a, b, 0x20), _mm256_permute2f128_ps(a, b, 0x31));
}
inline int list_lanes(Vec a, Vec threshold, int first, int* indices) {
    int count = 0;
    for (int above = _mm256_movemask_ps(_mm256_cmp_ps(a, threshold, _CMP_GT_OQ)); above; above &= above - 1)
        indices[count++] = first + __builtin_ctz(above);
    return count;
}

using Wide = __m256d;
inline Wide splat_wide(double value) { return _mm256_set1_pd(value); }
inline Wide load(const double* from) { return _mm256_loadu_pd(from); }
inline Wide load_widened(const float* from) { return _mm256_cvtps_pd(_mm_loadu_ps(from)); }
inline void store(double* to, Wide a) { _mm256_storeu_pd(to, a); }
inline Wide mul_add(Wide a, Wide b, Wide c) { return _mm256_fmadd_pd(a, b, c); }
inline Wide mul_sub(Wide a, Wide b, Wide c) { return _mm256_fnmadd_pd(a, b, c); }
inline double sum_wide(Wide a) { return (a[0] + a[2]) + (a[1] + a[3]); }

#include "kernels_body.hpp"

}  // namespace

const Kernels avx2_kernels = kTable;

}  // namespace netinterp

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
