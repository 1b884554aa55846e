// For an epilogue that reads whole arrays with dense rows. Before a warp multiplies, it has its part
// of them brought to the L2 cache, as its few loads at a time could not hide the wait for memory.

#pragma once

#include "common/epilogue.cuh"
#include "common/warp.cuh"

namespace blasplan {

// Where the columns of a gate alternate, a tile IS_HALVED on its way to the epilogue.
template <class Epilogue, bool IS_HALVED, class... Arrays> struct Prefetching : Epilogue {
    using Prefetched = ArrayList<Arrays...>;

    template <class A> static void prefetch_rows(const auto &args, const auto &work, uint32 row) {
        constexpr int LINE = 8 * 128 / A::bits;
        auto at = work.corner;
        at.index[0] += row, at.index[1] >>= IS_HALVED;
        const auto *first = A::data(args) + offset_of<A>(args, at);
        for (uint32 i = lane() / 16 * LINE; i < work.columns >> IS_HALVED; i += 2 * LINE)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(first + i));
    }

    static void prefetch(const auto &args, const auto &work, uint32 warp) {
        if (const uint32 row = 16 * warp + lane() % 16; row < work.rows)
            (prefetch_rows<Arrays>(args, work, row), ...);
    }
};

} // namespace blasplan
