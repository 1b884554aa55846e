// A gate whose halves are alternate columns of `b`. The mainloop knows nothing of it, and lanes
// then trade their sums until those lie as a gate's do.

#pragma once

#include "gemm/store.cuh"

namespace blasplan {

template <class Epilogue> struct Alternating : Epilogue {};

template <class Mainloop> struct AsGated : Mainloop {
    using Whole = Mainloop::Scheduler;
    struct Scheduler : Whole {
        static constexpr TileShape TILE{Whole::TILE.m, Whole::TILE.n, Whole::TILE.k, true};
        static constexpr int COLUMNS = Whole::COLUMNS / 2;
    };
};

template <class Mainloop, class Epilogue, StoreConfig C>
struct Store<Mainloop, Alternating<Epilogue>, C, false> : Store<AsGated<Mainloop>, Epilogue, C> {
    using Gated = Store<AsGated<Mainloop>, Epilogue, C>;
    static constexpr int COUNT = Mainloop::ACCUMULATORS, REALS = Mainloop::Scheduler::COLUMNS / 2;

    // Of 8 results in a row, lane t has numbers t and t + 4, and is to have 2t and 2t + 1.
    static void run(const Gated::Accumulator &sums, const auto &args, auto work, uint32 warp,
                    char *buffer, auto &state) {
        typename Gated::Accumulator halves;
        const bool is_odd = lane() & 1, is_high = lane() & 2;
        const int source = 2 * is_odd + is_high;
#pragma unroll
        for (int i = 0; i < COUNT / 2; ++i) {
            const int half = i % 2, row = i / 2 % 2, part = i / (REALS / 2), j = i % (REALS / 2) / 4;
            const auto *from = sums + part * REALS + 8 * j + 2 * row + half;
            const auto first = __shfl_sync(~0u, is_odd ? +from[4] : +from[0], source, 4);
            const auto second = __shfl_sync(~0u, is_odd ? +from[0] : +from[4], source ^ 1, 4);
            auto *to = halves + part * REALS + half * REALS / 2 + 4 * j + 2 * row;
            to[0] = is_high ? second : first, to[1] = is_high ? first : second;
        }
        work.corner.index[1] /= 2, work.columns /= 2;
        Gated::run(halves, args, work, warp, buffer, state);
    }
};

} // namespace blasplan
