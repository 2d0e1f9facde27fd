// The full gradient from sparse rows. Each of its terms is a row of R, which is either computed from the rows in
// which that column fires, or read from its leaders at the price of a known error.
#pragma once

#include <atomic>
#include <utility>

#include "source.hpp"
#include "sparse_gram.hpp"

namespace netinterp {

// The largest entries of a row of R off the diagonal.
struct Leaders {
    struct Leader {
        int column;
        float value;
    };
    std::vector<Leader> entries;
    double rest;  // a bound on the size of every other entry, and on the error of these
};

// Shared by the threads. Whichever first needs a column's leaders finds them; any would find the same.
class LeaderBoard {
public:
    explicit LeaderBoard(int p) : leaders_(p) {}
    ~LeaderBoard() {
        for (auto& each : leaders_) delete each.load();
    }

    template <class Find>
    const Leaders& of(int column, Find find) {
        const Leaders* known = leaders_[column].load(std::memory_order_acquire);
        if (known) return *known;
        auto found = std::make_unique<Leaders>(find());
        return leaders_[column].compare_exchange_strong(known, found.get()) ? *found.release() : *known;
    }

private:
    std::vector<std::atomic<const Leaders*>> leaders_;
};

class SparseScan {
public:
    SparseScan(const SparseGram& gram, LeaderBoard& board, const std::vector<double>& penalty,
               const Kernels& kernels, Team& team);

    void scan(const WorkingSet& set, double tol, Shortlist& shortlist);

private:
    struct Term {
        int column;
        double weight;
        const Leaders* leaders;  // or null, if the row is to be taken whole
        double price;            // the error of using them, for each unit of work saved
    };

    Leaders find_leaders(int column, Shortlist& scratch);
    void add_whole(int column, double weight);
    void list(const WorkingSet& set, Shortlist& shortlist);
    void list_touched(const WorkingSet& set, Shortlist& shortlist);

    const SparseGram& gram_;
    const SparseRows& data_;
    LeaderBoard& board_;
    const std::vector<double>& penalty_;
    const Kernels& kernels_;
    Team& team_;
    const double row_length_;
    const int most_leaders_;
    std::vector<Term> terms_;

    // The sum so far is Z'residual - shift * mean + stored rows + leaders. Listing it returns all to zero.
    Pages<double> residual_, sums_;
    std::vector<WeightedRow> touched_;
    double shift_ = 0;
    RowSum stored_;
    std::vector<Term> led_;
    Aligned<float> scores_;
};

}  // namespace netinterp
