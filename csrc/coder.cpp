#include "coder.hpp"

#include <stdexcept>

#include "team.hpp"

namespace netinterp {
namespace {

constexpr std::size_t kRowsPerTask = 64;

// One thread's scratch space. The chosen directions are orthogonalised as they come, and `basis_` holds the inner
// product of each resulting axis with every direction.
class Chooser {
public:
    Chooser(const Pursuit& pursuit, const Kernels& kernels)
        : pursuit_(pursuit),
          kernels_(kernels),
          n_(pursuit.n_latents),
          padded_(round_up(n_, kMaxLanes) | kMaxLanes),  // An odd number of cache lines, so that rows do not clash.
          basis_(static_cast<std::size_t>(pursuit.max_active) * padded_),
          diagonal_(padded_),
          products_(padded_),
          lengths_(padded_),
          gains_(padded_),
          weights_(pursuit.max_active),
          best_(padded_ + kMaxLanes) {
        for (int j = 0; j < n_; ++j) diagonal_[j] = gram(j)[j];
    }

    void choose(const float* projections, std::int64_t* chosen) {
        std::fill_n(chosen, pursuit_.max_active, -1);
        std::copy_n(projections, n_, products_.begin());
        lengths_ = diagonal_;
        for (int step = 0; step < pursuit_.max_active; ++step) {
            kernels_.gains(products_.data(), lengths_.data(), pursuit_.damping, padded_, gains_.data());
            const float gain = kernels_.largest(gains_.data(), padded_);
            if (!(gain > pursuit_.min_gain)) return;
            if (!kernels_.list_above(gains_.data(), padded_, std::nextafter(gain, 0.f), best_.data())) return;
            const int latent = chosen[step] = best_[0];
            if (step + 1 == pursuit_.max_active) return;
            std::copy_n(gram(latent), n_, axis(step));
            for (int earlier = 0; earlier < step; ++earlier) weights_[earlier] = axis(earlier)[latent];
            const float scale = 1 / std::sqrt(lengths_[latent]);
            kernels_.project_out(basis_.data(), weights_.data(), step, scale, products_[latent] * scale, padded_,
                                 products_.data(), lengths_.data());
        }
    }

private:
    const float* gram(int latent) const { return pursuit_.gram + static_cast<std::size_t>(latent) * n_; }
    float* axis(int step) { return basis_.data() + static_cast<std::size_t>(step) * padded_; }

    const Pursuit& pursuit_;
    const Kernels& kernels_;
    const int n_, padded_;
    Aligned<float> basis_, diagonal_, products_, lengths_, gains_, weights_;
    std::vector<int> best_;
};

}  // namespace

void pursue(const Pursuit& pursuit, std::int64_t* chosen, const Kernels& kernels, int n_threads,
            const std::function<void()>& poll) {
    if (pursuit.max_active < 1 || n_threads < 1)
        throw std::invalid_argument("max_active and n_threads must be at least 1.");
    if (!(pursuit.min_gain >= 0 && pursuit.damping >= 0))
        throw std::invalid_argument("min_gain and damping must not be negative.");
    Team(n_threads, poll).run(static_cast<int>((pursuit.n_rows + kRowsPerTask - 1) / kRowsPerTask), [&] {
        return [&, chooser = Chooser(pursuit, kernels)](int task) mutable {
            const std::size_t first = task * kRowsPerTask, end = std::min(pursuit.n_rows, first + kRowsPerTask);
            for (std::size_t row = first; row < end; ++row)
                chooser.choose(pursuit.projections + row * pursuit.n_latents, chosen + row * pursuit.max_active);
        };
    });
}

}  // namespace netinterp
