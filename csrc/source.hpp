// Where one thread's lassos get the entries of R: a stored matrix, or sparse rows from which they are computed.
#pragma once

#include <optional>

#include "kernels.hpp"
#include "working_set.hpp"

namespace netinterp {

// The result of a scan of the full gradient. A score is a gradient outside the working set.
struct Shortlist {
    explicit Shortlist(int p) : columns(p + 3 * kMaxLanes), scores(columns.size()) {}

    // Sets the floor so that it lets in near misses, and every score that an error this large leaves in doubt.
    void open(double penalty, double tol, double largest_error) {
        error = largest_error;
        floor = std::min(static_cast<float>(0.95 * penalty),
                         std::nextafter(static_cast<float>(penalty + tol - error), -HUGE_VALF));
    }

    // Fills the last vector of scores with zeros, and returns its end.
    int pad() {
        std::fill_n(scores.begin() + count, kMaxLanes, 0.f);
        return round_up(count, kMaxLanes);
    }

    std::vector<int> columns;  // the first `count` are those whose scores exceed the floor in size
    Aligned<float> scores;
    int count = 0;
    float floor = 0;
    double error = 0;  // a bound on that of any score, listed or not
};

// Fills an opened shortlist from the gradient at all p columns, which is padded to whole vectors and is
// overwritten.
inline void list_outside(const WorkingSet& set, float* gradient, int p, const Kernels& kernels,
                         Shortlist& shortlist) {
    const int width = round_up(p, kMaxLanes);
    const float never = std::nanf("");  // exceeds no floor
    std::fill(gradient + p, gradient + width, never);
    gradient[set.node] = never;
    for (const int j : set.members) gradient[j] = never;
    shortlist.count = kernels.list_above(gradient, width, shortlist.floor, shortlist.columns.data());
    for (int k = 0; k < shortlist.count; ++k) shortlist.scores[k] = gradient[shortlist.columns[k]];
}

class Source {
public:
    virtual ~Source() = default;

    // Begins a node. Nothing carries over from the one before.
    virtual void start(int /*node*/) {}

    double diagonal(int i) const { return diagonal_[i]; }
    float largest(int i) const { return largest_[i]; }  // a bound on the row's absolute entries off the diagonal
    virtual void gather(int i, const int* columns, int count, float* out) = 0;
    virtual void gather(int i, const int* columns, int count, double* out) = 0;

    // The rows of members `first` to `last` - 1, in tiles, each over at least the members before it and at
    // most `last` of them.
    virtual void gather_rows(const int* members, int first, int last, float* out, int lanes) {
        for (int a = first; a < last; ++a, out += lanes)
            for (int b = 0; b < a; b += lanes)
                gather(members[a], members + b, std::min(lanes, a - b), out + b * lanes);
    }

    virtual void scan(const WorkingSet& set, double tol, Shortlist& shortlist) = 0;
    // The gradient at a column outside the working set, as of the last scan, in float64 and up to its sign.
    virtual double gradient(const WorkingSet& set, int column) = 0;

    // How many members a working set of this size may take in at once. The dearer a scan, the more.
    virtual int room(int size) const = 0;
    // With more violators than this, the working set is solved only roughly before the next scan.
    virtual int settled(int size) const = 0;
    // A source may solve a working set itself, if its square is too large to hold. Returns the KKT residual in it.
    virtual std::optional<double> solve_if_large(WorkingSet& /*set*/, double /*tol*/) { return std::nullopt; }

protected:
    Source(const double* diagonal, const float* largest) : diagonal_(diagonal), largest_(largest) {}

private:
    const double* diagonal_;
    const float* largest_;
};

}  // namespace netinterp
