// The entries of a few sparse columns, chained by row, so that their products with one more column cost only its
// entries and the pairs that meet. The chains start in a hash table, which stays in the cache where an array with
// a place for every row would not.
#pragma once

#include <utility>

#include "compressed.hpp"
#include "kernels.hpp"

namespace netinterp {

class Chains {
public:
    static constexpr int kPlaceBits = 12;  // the columns are told apart by places below 1 << kPlaceBits

    explicit Chains(const Compressed& columns) : columns_(columns), links_(1) {}

    std::size_t size() const { return size_; }

    void clear() {
        held_.clear();
        size_ = bits_ = 0;
    }

    // Makes room for this many more entries, which must keep the total below 1 << 31.
    void reserve(std::size_t more) {
        at_least(links_, size_ + more + 1);
        int bits = kPlaceBits;
        while (std::size_t{1} << bits < std::min<std::size_t>(2 * (size_ + more), columns_.length)) ++bits;
        if (bits <= bits_) return;
        bits_ = bits;
        heads_.assign(std::size_t{1} << bits, 0);
        size_ = 0;
        for (const Held column : held_) link(column);
    }

    // products[place] += the product of this scaled column with the one held at that place; then it is held too.
    void add(int column, double scale, int place, double* products) {
        reserve(columns_.count(column));
        held_.push_back({column, place, scale});
        walk(link(held_.back()), [=](int other, double product) { products[other] += product; });
    }

    // The product of a column with the sum of those held, each times weights[its place].
    double product(int column, const double* weights) {
        if (held_.empty()) return 0;
        at_least(walkers_, columns_.count(column));
        Walker* next = walkers_.data();
        columns_.for_each(column, [&, heads = heads_.data(), bits = bits_](int row, double x) {
            *next = {x, heads[bucket(row, bits)], tag(row, bits)};
            next += next->link != 0;
        });
        double sum = 0;
        walk(next, [&](int other, double product) { sum += product * weights[other]; });
        return sum;
    }

private:
    static constexpr double kZeroAndOne[] = {0, 1};  // a conversion from bool would compile to a branch

    struct Held {
        int column, place;
        double scale;
    };
    struct Link {
        double value;
        std::uint32_t next;  // 0 ends a chain
        std::uint32_t key;   // the tag and the place
    };
    struct Walker {  // an entry on its way along a chain
        double value;
        std::uint32_t link, tag;
    };

    // Together these identify a row. The mixing spreads out rows that recur at a fixed interval.
    static std::uint32_t tag(std::uint32_t row, int bits) { return row >> bits; }
    static std::uint32_t bucket(std::uint32_t row, int bits) {
        return (row + 40503 * (row >> bits)) & ((1u << bits) - 1);
    }

    // Returns the end of the walkers for the entries whose chains were not empty.
    Walker* link(const Held held) {
        at_least(walkers_, columns_.count(held.column));
        Walker* next = walkers_.data();
        auto size = static_cast<std::uint32_t>(size_);
        columns_.for_each(held.column,
                          [&, heads = heads_.data(), links = links_.data(), bits = bits_](int row, double x) {
                              const std::uint32_t before = std::exchange(heads[bucket(row, bits)], ++size);
                              links[size] = {x * held.scale, before, tag(row, bits) << kPlaceBits | held.place};
                              *next = {x * held.scale, before, tag(row, bits)};
                              next += before != 0;
                          });
        size_ = size;
        return next;
    }

    // All walkers advance a step at a time, so that no branch depends on a chain's length.
    template <class Function>
    void walk(Walker* end, Function meet) {
        Walker* const begin = walkers_.data();
        const Link* links = links_.data();
        while (end != begin) {
            Walker* next = begin;
            for (const Walker* at = begin; at != end; ++at) {
                const Walker walker = *at;
                const Link link = links[walker.link];
                const double same_row = kZeroAndOne[link.key >> kPlaceBits == walker.tag];
                meet(link.key & ((1 << kPlaceBits) - 1), walker.value * link.value * same_row);
                *next = {walker.value, link.next, walker.tag};
                next += link.next != 0;
            }
            end = next;
        }
    }

    const Compressed& columns_;
    std::vector<Held> held_;
    std::vector<std::uint32_t> heads_;
    std::vector<Link> links_;
    std::vector<Walker> walkers_;
    std::size_t size_ = 0;
    int bits_ = 0;
};

}  // namespace netinterp
