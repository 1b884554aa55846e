// The mainloop for two operands of one 16-bit type, which are multiplied from shared memory. A
// warpgroup takes each 64 rows. Every accumulator takes K in order, 16 at a time, so every tile
// and layout gives the same bits.

#pragma once

#include "common/mma.cuh"
#include "gemm/dense/realigner.cuh"
#include "gemm/gemm.cuh"
#include "gemm/panel_loader.cuh"

namespace blasplan {

struct DenseConfig {
    Instruction instruction;
    int stages, producer_warps;
    Loading a, b;
};

template <int COUNT> struct Overhangs {
    Overhang all[COUNT];
    Overhang *from(int first) { return all + first; }
};
template <> struct Overhangs<0> {
    Overhang *from(int) { return nullptr; }
};

template <class S, DenseConfig C, class A, class B, class AIndex, class BIndex>
struct DenseMainloop {
    using Scheduler = S;
    using Args = S::Args;
    using Work = S::Work;
    using Core = TensorCore<typename A::Type>;
    using PanelsOfA = Panels<S, 0, A, AIndex, C.a>;
    using PanelsOfB = Panels<S, 1, B, BIndex, C.b>;
    using LoaderOfA = Loader<PanelsOfA, C.producer_warps>;
    using LoaderOfB = Loader<PanelsOfB, C.producer_warps>;
    static constexpr int TILE_N = S::TILE.n;
    static_assert(same<typename A::Type, typename B::Type>);

    using Sum = float;
    static constexpr int WARPS = S::TILE.m / 16, ACCUMULATORS = TILE_N / 2, K_GROUPS = 1;
    static constexpr bool IS_TRANSPOSED = false, IS_LARGE = S::TILE.m * TILE_N > 128 * 128;
    // Four warpgroups hide each other's epilogues, but have few registers each.
    static constexpr int PRODUCER_REGISTERS = WARPS > 8 ? 32 : 104 * IS_LARGE;
    static constexpr int CONSUMER_REGISTERS = WARPS > 8 ? 112 : 200 * IS_LARGE;
    static constexpr bool HAS_RUNS = requires(Work work) { work.ends_run; };

    template <Method M> static constexpr bool USES = C.a.method == M || C.b.method == M;
    static constexpr bool COPIES = LoaderOfA::COPIES || LoaderOfB::COPIES;

    struct Stage : Overhangs<PanelsOfA::OVERHANGS + PanelsOfB::OVERHANGS> {
        Panel a[PanelsOfA::COUNT], b[PanelsOfB::COUNT];
        Overhang *overhangs(int axis) { return this->from(axis * PanelsOfA::OVERHANGS); }
    };
    struct Storage {
        Stage stages[C.stages];
        Pipeline<C.stages> pipeline;
    };
    static Storage &storage() { return shared<Storage>(); }

    static void init() {
        if (threadIdx.x == 0) storage().pipeline.init(C.producer_warps, WARPS);
        if constexpr (USES<TMA>) fence_async_proxy();
    }

    // Along a run `a` stays the same. If its k-tiles divide the stages, each stays in its own.
    static bool holds_a(const Work &work) {
        if constexpr (HAS_RUNS && C.a.method != REALIGNED)
#pragma unroll
            for (uint32 count = 1; count <= C.stages; ++count)
                if (C.stages % count == 0 && work.last == count)
                    return work.passed >= C.stages / count * S::COLUMNS;
        return false;
    }

    static void produce(const Args &args, const TensorMaps &maps, uint32 producer) {
        if (producer >= C.producer_warps) return;
        PipelineState<C.stages> state;
        each_k_tile<S, LoaderOfA, LoaderOfB>(args, maps, [&](auto &a, auto &b, uint32 k) {
            Barrier &full = storage().pipeline.wait_empty(state);
            Stage &stage = storage().stages[state.stage];
            b.start(stage.b, maps, k, full, stage.overhangs(1));
            const bool loads_a = !holds_a(a.operand.work);
            if (loads_a) a.start(stage.a, maps, k, full, stage.overhangs(0));
            if (a.copies(k) || b.copies(k)) full.expect_cp_async();
            if (loads_a) a.complete(stage.a, k);
            b.complete(stage.b, k);
            if constexpr (USES<SCALAR> && C.instruction == WGMMA) fence_async_proxy();
            full.arrive();
            state.advance();
        });
    }

    const uint32 warp;
    PipelineState<C.stages> state;

    DenseMainloop(uint32 warp) : warp(warp) {}

    template <bool ADDS> void by_wgmma(float (&accumulator)[ACCUMULATORS], Stage &stage) const {
        if constexpr (COPIES && !USES<REALIGNED>) fence_async_proxy();
        const uint64 a = wgmma_descriptor(in_shared(&stage.a[warp / 4])),
                     b = wgmma_descriptor(in_shared(stage.b));
        wgmma_group([&] {
            unrolled<4>([&]<int I>(Int<I>) {
                Core::template wgmma<TILE_N, C.a.is_mn_major, C.b.is_mn_major, ADDS || I>(
                    accumulator, a + I * (C.a.is_mn_major ? 128 : 2),
                    b + I * (C.b.is_mn_major ? 128 : 2));
            });
        });
    }

    void by_mma(float (&accumulator)[ACCUMULATORS], Stage &stage) const {
        const int odd = lane() / 8 % 2, high = lane() / 16;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            uint32 a[4], b[4];
            fragment<C.a.is_mn_major>(a, stage.a[warp / 4], warp % 4 * 2 + odd, 2 * i + high);
#pragma unroll
            for (int j = 0; j < TILE_N / 16; ++j) {
                fragment<C.b.is_mn_major>(b, stage.b[j / 4], j % 4 * 2 + high, 2 * i + odd);
                Core::mma(&accumulator[8 * j], a, b[0], b[1]);
                Core::mma(&accumulator[8 * j + 4], a, b[2], b[3]);
            }
        }
        // A barrier does not order these loads before TMA's next stores.
        if constexpr (USES<TMA>) fence_async_proxy();
    }

    // Warps multiply even if they have no rows. Tiles that share a matrix find it in the cache only
    // while they keep in step, so a half-empty one must take as long as any other.
    void multiply(float (&accumulator)[ACCUMULATORS], const Args &args, const Work &work,
                  uint32 first, uint32 last) {
        constexpr bool is_async = C.instruction == WGMMA;
        // Where the epilogue is the bound, even clearing the accumulator counts.
        constexpr bool overwrites = is_async && HAS_RUNS && S::CONFIG.ragged == NO_GROUPS;
        if constexpr (!overwrites) {
#pragma unroll
            for (float &x : accumulator) x = 0;
            if constexpr (is_async) pin(accumulator);
        }
        const Realigner<PanelsOfA, WARPS / 4> a({args, work}, warp);
        const Realigner<PanelsOfB, WARPS / 4> b({args, work}, warp);
        const uint32 count = last - first;
        Barrier *running = storage().pipeline.empty; // released once the next stage has started
        const auto step = [&]<int ADDS>(Int<ADDS>, uint32 number) {
            Barrier &empty = storage().pipeline.wait_full(state);
            Stage &stage = storage().stages[state.stage];
            if constexpr (USES<REALIGNED>) {
                a.realign(stage.a, stage.overhangs(0), warp);
                b.realign(stage.b, stage.overhangs(1), warp);
                if constexpr (is_async) fence_async_proxy();
                sync_consumers<WARPS>();
            }
            if constexpr (is_async) by_wgmma<ADDS>(accumulator, stage), running->arrive(number);
            else by_mma(accumulator, stage), empty.arrive();
            running = &empty;
        };
        if constexpr (overwrites) step(Int<false>(), 0), state.advance();
#pragma unroll 1
        for (uint32 number = overwrites; number < count; ++number, state.advance())
            step(Int<true>(), number);
        if constexpr (is_async) wgmma_wait(accumulator), running->arrive(count);
    }
};

} // namespace blasplan
