// Rows of R in 16 bits, without the diagonal. Scanning a full gradient is bound by memory traffic, which this
// halves; the rounding error has a strict bound, so the scan still proves optimality.
#pragma once

#include "kernels.hpp"
#include "pages.hpp"

namespace netinterp {

class PackedRows {
public:
    PackedRows(int count, int length)
        : width_(round_up(length, 2 * kMaxLanes)),
          stride_(width_ / 2 | kMaxLanes),  // an odd number of cache lines, or rows would evict each other
          words_(count * stride_),
          largest_(count) {}

    // `entries` has width() values, none beyond `largest` in size.
    void store(int i, const float* entries, float largest, const Kernels& kernels) {
        largest_[i] = std::max(largest, 1e-25f);  // keeps the scale finite
        kernels.pack(entries, kLevels / largest_[i], width_ / 2, words_.data() + i * stride_);
    }

    int width() const { return width_; }  // of a row with its padding
    const std::int32_t* row(int i) const { return words_.data() + i * stride_; }
    const float* largest() const { return largest_.data(); }

private:
    int width_;
    std::size_t stride_;
    Pages<std::int32_t> words_;
    std::vector<float> largest_;
};

// A weighted sum of packed rows.
class RowSum {
public:
    RowSum(const PackedRows& packed, const Kernels& kernels) : packed_(packed), kernels_(kernels) {}

    void clear() { rows_.clear(), weights_.clear(), mass_ = 0; }
    int count() const { return static_cast<int>(rows_.size()); }

    void add(int i, double weight) {
        const double size = weight * packed_.largest()[i];
        rows_.push_back(packed_.row(i));
        weights_.push_back(static_cast<float>(size * (1 / (65536.0 * kLevels))));
        mass_ += std::abs(size);
    }

    void write(float* out) const {
        if (rows_.empty()) std::fill_n(out, packed_.width(), 0.f);
        kernels_.combine(rows_.data(), weights_.data(), count(), packed_.width() / 2, out);
    }

    // Half a level for each entry, float32 rounding for each term of the sum, and weights that underflow.
    double error() const { return mass_ * (0.52 / kLevels + (count() + 8) * 0x1p-23) + count() * 1e-35; }

private:
    const PackedRows& packed_;
    const Kernels& kernels_;
    std::vector<const std::int32_t*> rows_;
    std::vector<float> weights_;
    double mass_ = 0;
};

}  // namespace netinterp
