// The epilogue store, with reductions. A tile has whole lines, and four lanes sweep each of them in
// shared memory.

#pragma once

#include "medium/store.cuh"
#include "reduce/sweep.cuh"

namespace blasplan {

template <MediumConfig C, class Epilogue, class Whole, class... R>
struct MediumStore<C, Reducing<Epilogue, Whole, R...>> : MediumStore<C, Epilogue> {
    using Threads = TileThreads<C>;
    static constexpr int LANES = 4, V = 4;

    template <int AXIS, class Args> void sweep(const Args &args, const auto &corner, uint32 lines) {
        using Index = Args::Index;
        constexpr bool is_last = AXIS || (... && (R::AXIS == 0));
        using Own = Sweep<SweepConfig{AXIS, LANES, 1, V, is_last}, Reducing<Epilogue, Whole, R...>>;
        const Index end = corner.index[1 - AXIS] + lines;
#pragma unroll 1
        for (uint32 first = 0; first < lines; first += Threads::COUNT / LANES) {
            Place<Args, AXIS> start;
            memcpy(start.index, corner.index, sizeof(start.index));
            const uint32 line = first + Threads::own() / LANES;
            start.index[1 - AXIS] += line;
            Own::run(
                args, start, Index(1), end, Index(args.axes[AXIS].valid), [&](auto &x, auto *at) {
#pragma unroll
                    for (int j = 0; j < V; ++j) {
                        const uint32 own = at->index[AXIS] + LANES * j;
                        x[0][j] = at->has(j) ? this->sums[AXIS ? line : own][AXIS ? own : line] : 0;
                    }
                });
        }
    }

    // Whole results come last, as one may overwrite `c`.
    void run(const auto &args, const auto &corner, uint32 rows, uint32 columns) {
        constexpr bool down = (... || (R::AXIS == 0)), across = (... || (R::AXIS == 1));
        if constexpr (down) sweep<0>(args, corner, columns);
        if constexpr (down && across) Threads::sync();
        if constexpr (across) sweep<1>(args, corner, rows);
    }
};

} // namespace blasplan
