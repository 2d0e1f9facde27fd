// A view of the caller's square, row-major matrix, in either precision.
#pragma once

#include <algorithm>
#include <cstddef>

#include "kernels.hpp"

namespace netinterp {

class Matrix {
public:
    Matrix(const float* data, int size) : narrow_(data), size_(size) {}
    Matrix(const double* data, int size) : wide_(data), size_(size) {}

    int size() const { return size_; }
    double operator()(int i, int j) const { return narrow_ ? narrow_[start(i) + j] : wide_[start(i) + j]; }

    void copy_row(int i, float* out) const {
        with_row(i, [&](const auto* row) {
            for (int j = 0; j < size_; ++j) out[j] = static_cast<float>(row[j]);
        });
    }

    template <class T>
    void gather(int i, const int* columns, int count, T* out) const {
        with_row(i, [&](const auto* row) {
            for (int k = 0; k < count; ++k) out[k] = static_cast<T>(row[columns[k]]);
        });
    }

    // As Source::gather_rows. Four rows at a time share the loads of the indices.
    template <int kLanes>
    void gather_rows(const int* members, int first, int last, float* out) const {
        with_row(0, [&](const auto* data) {
            int a = first;
            for (; a + 4 <= last; a += 4, out += 4 * kLanes) {
                const std::array rows{data + start(members[a]), data + start(members[a + 1]),
                                      data + start(members[a + 2]), data + start(members[a + 3])};
                for (int b = 0; b < a + 3; b += 2) {
                    const std::size_t i = members[b], j = members[b + 1];
                    float* to = out + in_tiles(b, kLanes);
                    for (int k = 0; k < 4; ++k) copy_pair(rows[k] + i, rows[k] + j, to + k * kLanes);
                }
            }
            for (; a < last; ++a, out += kLanes)
                for (int b = 0; b < a; ++b)
                    out[in_tiles(b, kLanes)] = static_cast<float>(data[start(members[a]) + members[b]]);
        });
    }

private:
    static void copy_pair(const double* a, const double* b, float* to) {
        to[0] = static_cast<float>(*a), to[1] = static_cast<float>(*b);
    }

    static void copy_pair(const float* a, const float* b, float* to) {
#ifdef NETINTERP_X86  // through an integer register, for which there are twice as many load ports
        std::uint32_t low, high;
        std::memcpy(&low, a, sizeof low), std::memcpy(&high, b, sizeof high);
        const std::uint64_t both = low | std::uint64_t{high} << 32;
        std::memcpy(to, &both, sizeof both);
#else
        to[0] = *a, to[1] = *b;
#endif
    }

    std::size_t start(int i) const { return static_cast<std::size_t>(i) * size_; }

    template <class Function>
    void with_row(int i, Function function) const {
        narrow_ ? function(narrow_ + start(i)) : function(wide_ + start(i));
    }

    const float* narrow_ = nullptr;
    const double* wide_ = nullptr;
    int size_;
};

}  // namespace netinterp
