#include "coder.hpp"

#include <cmath>
#include <limits>
#include <stdexcept>

#include "team.hpp"

namespace netinterp {
namespace {

constexpr std::size_t kRowsPerTask = 128;
constexpr double kMinPivot = 1e-6;  // below it, a direction is a mixture of the active ones
constexpr double kMinRate = 1e-9;
constexpr int kStepsPerUnit = 8;  // ties could otherwise make the path cycle

// Follows the solution from the penalty at which it is zero down to the row's own. It is linear between the
// points where a unit enters or leaves, so the result is exact after about as many steps as it has units.
class Path {
public:
    explicit Path(const Coding& coding)
        : coding_(coding),
          n_(coding.n_units),
          cap_(std::min(coding.max_active, n_)),
          factor_(static_cast<std::size_t>(cap_) * cap_),
          slopes_(cap_),
          codes_(n_),
          residuals_(n_),
          rates_(n_),
          barred_(n_) {}

    void solve(const float* projections, double penalty, float* codes) {
        const auto finite = [](double value) { return std::isfinite(value); };
        if (!finite(penalty) || !std::all_of(projections, projections + n_, finite)) {
            std::fill_n(codes, n_, std::numeric_limits<float>::quiet_NaN());
            return;
        }
        residuals_.assign(projections, projections + n_);
        codes_.assign(n_, 0);
        barred_.assign(n_, false);
        active_.clear();
        follow(penalty);
        // A unit that entered at a tie may hold only rounding error.
        const double noise = 1e-9 * *std::max_element(codes_.begin(), codes_.end());
        for (int j = 0; j < n_; ++j) codes[j] = codes_[j] > noise ? static_cast<float>(codes_[j]) : 0;
    }

private:
    const double* gram(int unit) const { return coding_.gram + static_cast<std::size_t>(unit) * n_; }
    double& factor(int row, int column) { return factor_[static_cast<std::size_t>(row) * cap_ + column]; }
    int size() const { return static_cast<int>(active_.size()); }

    void follow(double penalty) {
        double level = *std::max_element(residuals_.begin(), residuals_.end());
        for (int steps = kStepsPerUnit * n_; level > penalty && steps > 0; --steps) {
            find_slopes();
            double step = level - penalty;
            int entering = -1, leaving = -1;
            for (int j = 0; j < n_; ++j) {
                const double gap = std::max(level - residuals_[j], 0.0), rate = 1 - rates_[j];
                if (gap < step * rate && rate > kMinRate && !barred_[j]) step = gap / rate, entering = j;
            }
            for (int k = 0; k < size(); ++k) {
                const double held = std::max(codes_[active_[k]], 0.0);
                if (held < -step * slopes_[k]) step = -held / slopes_[k], leaving = k;
            }
            for (int k = 0; k < size(); ++k) codes_[active_[k]] += step * slopes_[k];
            for (int j = 0; j < n_; ++j) residuals_[j] -= step * rates_[j];
            level -= step;
            if (leaving >= 0)
                leave(leaving);
            else if (entering >= 0 && size() < cap_)
                enter(entering);
            else
                return;
        }
    }

    // How fast the active codes grow, and every residual correlation falls, as the penalty falls.
    void find_slopes() {
        for (int i = 0; i < size(); ++i) {
            double sum = 1;
            for (int k = 0; k < i; ++k) sum -= factor(i, k) * slopes_[k];
            slopes_[i] = sum / factor(i, i);
        }
        rates_.assign(n_, 0);
        for (int i = size() - 1; i >= 0; --i) {
            for (int k = i + 1; k < size(); ++k) slopes_[i] -= factor(k, i) * slopes_[k];
            const double slope = slopes_[i] /= factor(i, i);
            const double* row = gram(active_[i]);
            for (int j = 0; j < n_; ++j) rates_[j] += slope * row[j];
        }
    }

    // Adds a row to the Cholesky factor of the active units' Gram matrix.
    void enter(int unit) {
        const int last = size();
        double pivot = gram(unit)[unit];
        for (int i = 0; i < last; ++i) {
            double sum = gram(unit)[active_[i]];
            for (int k = 0; k < i; ++k) sum -= factor(i, k) * factor(last, k);
            factor(last, i) = sum / factor(i, i);
            pivot -= factor(last, i) * factor(last, i);
        }
        barred_[unit] = true;
        if (!(pivot > kMinPivot)) return;
        factor(last, last) = std::sqrt(pivot);
        active_.push_back(unit);
    }

    void leave(int place) {
        codes_[active_[place]] = 0;
        staying_ = active_;
        staying_.erase(staying_.begin() + place);
        active_.clear();
        barred_.assign(n_, false);
        for (const int unit : staying_) enter(unit);
    }

    const Coding& coding_;
    const int n_, cap_;
    std::vector<double> factor_, slopes_, codes_, residuals_, rates_;
    std::vector<char> barred_;  // active, or a mixture of the active units
    std::vector<int> active_, staying_;
};

}  // namespace

void code(const Coding& coding, float* codes, int n_threads, const std::function<void()>& poll) {
    if (coding.max_active < 1 || n_threads < 1)
        throw std::invalid_argument("max_active and n_threads must be at least 1.");
    if (std::any_of(coding.penalties, coding.penalties + coding.n_rows, [](float each) { return each < 0; }))
        throw std::invalid_argument("penalties must not be negative.");
    if (coding.n_units == 0) return;
    const std::size_t width = coding.n_units;
    Team(n_threads, poll).run(static_cast<int>((coding.n_rows + kRowsPerTask - 1) / kRowsPerTask), [&] {
        return [&, path = Path(coding)](int task) mutable {
            const std::size_t first = task * kRowsPerTask, end = std::min(coding.n_rows, first + kRowsPerTask);
            for (std::size_t row = first; row < end; ++row)
                path.solve(coding.projections + row * width, coding.penalties[row], codes + row * width);
        };
    });
}

}  // namespace netinterp
