// The portable path: four lanes, which become SSE2 or NEON.
#include "kernels.hpp"

namespace netinterp {
namespace {

constexpr const char* kName = "generic";
constexpr int kLanes = 4;

#ifdef __GNUC__
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Words = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));

inline Vec add(Vec a, Vec b) { return a + b; }
inline Vec sub(Vec a, Vec b) { return a - b; }
inline Vec mul(Vec a, Vec b) { return a * b; }
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec load_shifted(const std::int32_t* words, int shift) {
    Bits bits;
    std::memcpy(&bits, words, sizeof bits);
    return __builtin_convertvector((Words)(bits << shift), Vec);
}
#else  // compilers without vector types, such as MSVC
using Vec = std::array<float, kLanes>;

template <class Function>
inline Vec each(Function lane) {
    return {lane(0), lane(1), lane(2), lane(3)};
}
inline Vec add(Vec a, Vec b) {
    return each([&](int l) { return a[l] + b[l]; });
}
inline Vec sub(Vec a, Vec b) {
    return each([&](int l) { return a[l] - b[l]; });
}
inline Vec mul(Vec a, Vec b) {
    return each([&](int l) { return a[l] * b[l]; });
}
inline Vec min(Vec a, Vec b) {
    return each([&](int l) { return a[l] < b[l] ? a[l] : b[l]; });
}
inline Vec max(Vec a, Vec b) {
    return each([&](int l) { return a[l] > b[l] ? a[l] : b[l]; });
}
inline Vec load_shifted(const std::int32_t* words, int shift) {
    return each([=](int l) {
        return static_cast<float>(static_cast<std::int32_t>(static_cast<std::uint32_t>(words[l]) << shift));
    });
}
#endif

inline Vec splat(float value) { return Vec{value, value, value, value}; }
inline Vec load(const float* from) {
    Vec a;
    std::memcpy(&a, from, sizeof a);
    return a;
}
inline void store(float* to, Vec a) { std::memcpy(to, &a, sizeof a); }
inline Vec mul_add(Vec a, Vec b, Vec c) { return add(c, mul(a, b)); }
inline Vec mul_sub(Vec a, Vec b, Vec c) { return sub(c, mul(a, b)); }
inline Vec broadcast(Vec a, int l) { return splat(a[l]); }
inline Vec load_high(const std::int32_t* words) { return load_shifted(words, 0); }
inline Vec load_low(const std::int32_t* words) { return load_shifted(words, 16); }
inline Vec add_pairs(Vec a, Vec b) { return add(Vec{a[0], a[2], b[0], b[2]}, Vec{a[1], a[3], b[1], b[3]}); }
inline Vec sum_each(const Vec* v) { return add_pairs(add_pairs(v[0], v[1]), add_pairs(v[2], v[3])); }
inline int list_lanes(Vec a, Vec threshold, int first, int* indices) {
    int count = 0;
    for (int l = 0; l < kLanes; ++l) indices[count] = first + l, count += a[l] > threshold[l];
    return count;
}

struct Wide {
    double a, b;
};
inline Wide splat_wide(double value) { return {value, value}; }
inline Wide load(const double* from) { return {from[0], from[1]}; }
inline Wide load_widened(const float* from) { return {from[0], from[1]}; }
inline void store(double* to, Wide x) { to[0] = x.a, to[1] = x.b; }
inline Wide mul_add(Wide x, Wide y, Wide z) { return {z.a + x.a * y.a, z.b + x.b * y.b}; }
inline Wide mul_sub(Wide x, Wide y, Wide z) { return {z.a - x.a * y.a, z.b - x.b * y.b}; }
inline double sum_wide(Wide x) { return x.a + x.b; }

#include "kernels_body.hpp"

}  // namespace

const Kernels generic_kernels = kTable;

std::vector<const Kernels*> available_kernels() {
    std::vector<const Kernels*> paths;
#ifdef NETINTERP_X86
    if (__builtin_cpu_supports("avx512f")) paths.push_back(&avx512_kernels);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) paths.push_back(&avx2_kernels);
#endif
    paths.push_back(&generic_kernels);
    return paths;
}

}  // namespace netinterp
