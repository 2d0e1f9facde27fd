#include "kernels.hpp"
#ifdef NETINTERP_X86

// After the includes, so that no inline function that other files share is compiled for this target.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,fma,popcnt"))), apply_to = function)
#else
#pragma GCC target("avx512f,fma,popcnt")
#endif

namespace netinterp {
namespace {

constexpr const char* kName = "avx512";
constexpr int kLanes = 16;
using Vec = __m512;

inline Vec splat(float value) { return _mm512_set1_ps(value); }
inline Vec load(const float* from) { return _mm512_loadu_ps(from); }
inline void store(float* to, Vec a) { _mm512_storeu_ps(to, a); }
inline Vec add(Vec a, Vec b) { return _mm512_add_ps(a, b); }
inline Vec sub(Vec a, Vec b) { return _mm512_sub_ps(a, b); }
inline Vec mul(Vec a, Vec b) { return _mm512_mul_ps(a, b); }
inline Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
inline Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
inline Vec mul_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec mul_sub(Vec a, Vec b, Vec c) { return _mm512_fnmadd_ps(a, b, c); }
inline Vec broadcast(Vec a, int l) { return _mm512_permutexvar_ps(_mm512_set1_epi32(l), a); }
inline Vec load_high(const std::int32_t* words) { return _mm512_cvtepi32_ps(_mm512_loadu_si512(words)); }
inline Vec load_low(const std::int32_t* words) {
    return _mm512_cvtepi32_ps(_mm512_slli_epi32(_mm512_loadu_si512(words), 16));
}
inline Vec add_pairs(Vec a, Vec b) {
    const __m512i even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    const __m512i odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
    return add(_mm512_permutex2var_ps(a, even, b), _mm512_permutex2var_ps(a, odd, b));
}
inline Vec add_fours(const Vec* v) { return add_pairs(add_pairs(v[0], v[1]), add_pairs(v[2], v[3])); }
inline Vec sum_each(const Vec* v) {
    return add_pairs(add_pairs(add_fours(v), add_fours(v + 4)), add_pairs(add_fours(v + 8), add_fours(v + 12)));
}
inline int list_lanes(Vec a, Vec threshold, int first, int* indices) {
    const __mmask16 above = _mm512_cmp_ps_mask(a, threshold, _CMP_GT_OQ);
    const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    _mm512_storeu_si512(indices,
                        _mm512_maskz_compress_epi32(above, _mm512_add_epi32(lanes, _mm512_set1_epi32(first))));
    return __builtin_popcount(above);
}

using Wide = __m512d;
inline Wide splat_wide(double value) { return _mm512_set1_pd(value); }
inline Wide load(const double* from) { return _mm512_loadu_pd(from); }
inline Wide load_widened(const float* from) { return _mm512_cvtps_pd(_mm256_loadu_ps(from)); }
inline void store(double* to, Wide a) { _mm512_storeu_pd(to, a); }
inline Wide mul_add(Wide a, Wide b, Wide c) { return _mm512_fmadd_pd(a, b, c); }
inline Wide mul_sub(Wide a, Wide b, Wide c) { return _mm512_fnmadd_pd(a, b, c); }
inline double sum_wide(Wide a) { return _mm512_reduce_add_pd(a); }

#include "kernels_body.hpp"

}  // namespace

const Kernels avx512_kernels = kTable;

}  // namespace netinterp

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
