// Sparse coding: for each of many rows, a greedy choice of directions from one Gram matrix.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "kernels.hpp"

namespace netinterp {

// Each step takes the direction with the largest gain, c^2 / (n + damping). There c is its inner product with what
// the chosen directions leave of the row, which must be positive, and n is the squared length of its own part
// outside their span. A row is done after `max_active` steps, or when no gain exceeds `min_gain`.
struct Pursuit {
    const float* gram;         // latents by latents
    const float* projections;  // rows by latents
    std::size_t n_rows;
    int n_latents;
    int max_active;
    float min_gain;
    float damping;
};

// `chosen` is rows by max_active, and is filled up with -1. `poll` throws to abandon the work.
void pursue(const Pursuit& pursuit, std::int64_t* chosen, const Kernels& kernels, int n_threads,
            const std::function<void()>& poll);

}  // namespace netinterp
