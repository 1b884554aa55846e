// A batch of products of middling matrices. A few warps take one tile, which is mostly a whole
// result. An SM has many tiles at once, so some load while the others multiply.

#pragma once

#include "medium/accumulator.cuh"
#include "medium/store.cuh"

namespace blasplan {

template <MediumConfig C, class A, class B, class Epilogue, class Args>
void medium(const Args &args) {
    using Index = Args::Index;
    using Threads = TileThreads<C>;
    using PanelOfA = MediumPanel<C, 0, A, Args>;
    using PanelOfB = MediumPanel<C, 1, B, Args>;
    using Accumulator = MediumAccumulator<C, typename Epilogue::Math, PanelOfA, PanelOfB>;
    union alignas(16) Storage {
        Accumulator::Stage stages[C.stages];
        MediumStore<C, Epilogue> store;
    };
    static_assert(sizeof(Storage[C.tiles]) <= C.shared_bytes, "the step counts less than there is");

    extern __shared__ __align__(16) char storages[];
    const uint32 own = C.tiles > 1 ? warp() : 0;
    Storage &storage = reinterpret_cast<Storage *>(storages)[own];
    const Index tile = Index(blockIdx.x) * C.tiles + own;
    Place<Args, C.has_aligned_rows> corner;
    corner.unravel(args, tile);
    corner.index[0] *= C.m, corner.index[1] *= C.n;
    const PanelOfA a(args, corner);
    const PanelOfB b(args, corner);
    // Blocks that start early crowd where there happens to be room, which long ones pay for.
    pdl_wait<C.stages == 1>();
    if (tile >= Index(args.count)) return;

    const uint32 end = args.k;
    const auto load = [&](uint32 k_tile) {
        auto &stage = storage.stages[k_tile % C.stages];
        if (const uint32 k = k_tile * C.k; C.stages == 1 || k < end)
            a.load(stage.a, k), b.load(stage.b, k);
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    constexpr int AHEAD = C.stages > 1 ? C.stages - 1 : 1;
#pragma unroll 1
    for (uint32 k_tile = 0; k_tile < AHEAD; ++k_tile) load(k_tile);
    Accumulator accumulator{a, b};
    // In local memory: it is seldom used, and no register is free.
    volatile float total[C.promotes ? sizeof(accumulator.blocks) / 4 : 1];
    if constexpr (C.promotes) accumulator.each([&](float, int i) { total[i] = 0; });
#pragma unroll 1
    for (uint32 k_tile = 0; C.stages > 1 ? k_tile * C.k < end : !k_tile; ++k_tile) {
        asm volatile("cp.async.wait_group %0;" ::"n"(AHEAD - 1) : "memory");
        Threads::sync();
        if constexpr (C.stages > 1) load(k_tile + AHEAD);
        accumulator.add(storage.stages[k_tile % C.stages], end - k_tile * C.k);
        if constexpr (C.promotes)
            if ((k_tile + 1) * C.k % PROMOTED_K == 0)
                accumulator.each([&](float &x, int i) { total[i] = total[i] + x, x = 0; });
    }
    if constexpr (C.promotes) accumulator.each([&](float &x, int i) { x += total[i]; });
    Threads::sync();
    storage.store.stage(accumulator);
    Threads::sync();
    storage.store.run(args, corner, a.extent, b.extent);
}

} // namespace blasplan
