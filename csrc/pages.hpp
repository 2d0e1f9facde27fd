// A large array that starts uninitialised. It asks for huge pages, which are quicker to fill and to read at random.
#pragma once

#include <cstddef>
#include <memory>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace netinterp {

inline void prefetch([[maybe_unused]] const void* address) {
#ifdef __GNUC__
    __builtin_prefetch(address);
    asm volatile("");  // or GCC removes a loop that only prefetches
#endif
}

template <class T>
class Pages {
public:
    explicit Pages(std::size_t count) {
        constexpr std::size_t kHugePage = 2 << 20;
        const std::size_t bytes = count * sizeof(T), alignment = bytes < kHugePage / 4 ? 64 : kHugePage;
        std::size_t space = bytes + 2 * alignment;
        storage_.reset(new T[space / sizeof(T)]);
        void* start = storage_.get();
        data_ = static_cast<T*>(std::align(alignment, bytes, start, space));
#ifdef MADV_HUGEPAGE
        if (alignment == kHugePage) madvise(data_, space / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
    }

    T* data() { return data_; }
    const T* data() const { return data_; }
    T& operator[](std::size_t k) { return data_[k]; }

private:
    std::unique_ptr<T[]> storage_;
    T* data_;
};

}  // namespace netinterp
