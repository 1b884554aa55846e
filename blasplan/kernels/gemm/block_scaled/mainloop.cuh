// The mainloop for two K-major operands of FP8 or of int8, with their scales. A warpgroup takes each
// 64 rows, and promotes the sum of every k-tile.

#pragma once

#include "gemm/block_scaled/loader.cuh"
#include "gemm/block_scaled/promotion.cuh"
#include "gemm/gemm.cuh"

namespace blasplan {

struct BlockScaledConfig {
    Instruction instruction;
    int stages;
    ScaleBlock a_block, b_block;
    Loading a, b;
};

template <class S, BlockScaledConfig C, class A, class B, class AIndex, class BIndex, class AScales,
          class BScales>
struct BlockScaledMainloop {
    using Scheduler = S;
    using Args = S::Args;
    using Work = S::Work;
    using Core = TensorCore<typename A::Type, typename B::Type>;
    // If the columns' scales are the same all along K, they wait for its end.
    static constexpr bool BY_COLUMN = C.b_block.rows % 64, DEFERS = BY_COLUMN && C.b_block.k == 0;
    using PanelsOfA = Panels<S, 0, A, AIndex, C.a>;
    using PanelsOfB = Panels<S, 1, B, BIndex, C.b>;
    using LoaderOfA = ScaledLoader<PanelsOfA, AScales, C.a_block, 1>;
    using LoaderOfB = ScaledLoader<PanelsOfB, BScales, C.b_block, BY_COLUMN ? 1 : 64>;
    static constexpr bool IS_ASYNC = C.instruction == WGMMA;
    static constexpr bool USES_TMA = C.a.method == TMA || C.b.method == TMA;
    static constexpr bool COPIES = LoaderOfA::COPIES || LoaderOfB::COPIES;

    using Sum = float;
    static constexpr int WARPS = S::TILE.m / 16, ACCUMULATORS = S::TILE.n / 2, K_GROUPS = 1;
    static constexpr bool IS_TRANSPOSED = false, REALLOCATES = IS_ASYNC && WARPS > 4;
    static constexpr int PRODUCER_REGISTERS = REALLOCATES * (COPIES ? 72 : 56);
    static constexpr int CONSUMER_REGISTERS = REALLOCATES * (COPIES ? 216 : 224);

    // A partial sum has so many of a tile's panels. Where the registers hold two, the next is formed
    // while one is promoted.
    static constexpr int PART = IS_ASYNC && S::TILE.n > 64 ? 2 : 1, PARTS = PanelsOfB::COUNT / PART;
    static constexpr bool OVERLAPS = IS_ASYNC && PARTS == 1 && BY_COLUMN == DEFERS;
    using Partial = uint32[32 * PART];
    template <int NUMBER>
    using PromotionOf = Promotion<typename A::Type, 32 * PART * NUMBER, 32 * PART, !DEFERS>;

    struct Stage {
        Panel a[PanelsOfA::COUNT], b[PanelsOfB::COUNT];
    };
    struct Storage {
        Stage stages[C.stages];
        StageScales<S::TILE.m, S::TILE.n, BY_COLUMN> scales[C.stages];
        Pipeline<C.stages> pipeline;
    };
    static Storage &storage() { return shared<Storage>(); }

    static void init() {
        if (threadIdx.x == 0) storage().pipeline.init(4, WARPS);
        if constexpr (USES_TMA) fence_async_proxy();
    }

    static void produce(const Args &args, const TensorMaps &maps, uint32 producer) {
        PipelineState<C.stages> state;
        each_k_tile<S, LoaderOfA, LoaderOfB>(args, maps, [&](auto &a, auto &b, uint32 k) {
            Barrier &full = storage().pipeline.wait_empty(state);
            Stage &stage = storage().stages[state.stage];
            auto &scales = storage().scales[state.stage];
            b.start(stage.b, maps, k, full, producer), a.start(stage.a, maps, k, full, producer);
            b.start_scales(scales.b, k), a.start_scales(scales.a, k);
            full.expect_cp_async(), full.arrive();
            state.advance();
        });
    }

    const uint32 warp;
    PipelineState<C.stages> state;

    BlockScaledMainloop(uint32 warp) : warp(warp) {}

    uint32 next_stage() {
        storage().pipeline.wait_full(state);
        if constexpr (IS_ASYNC && COPIES) fence_async_proxy();
        const uint32 stage = state.stage;
        return state.advance(), stage;
    }

    static void release(uint32 stage, bool does = true) {
        // A barrier does not order ldmatrix before TMA's next stores.
        if constexpr (!IS_ASYNC && USES_TMA) fence_async_proxy();
        storage().pipeline.empty[stage].arrive(does);
    }

    void start(Partial &partial, Stage &stage, int part) const
        requires IS_ASYNC
    {
        const uint64 a = wgmma_descriptor(in_shared(&stage.a[warp / 4])),
                     b = wgmma_descriptor(in_shared(stage.b)) + part * PART * sizeof(Panel) / 16;
        wgmma_commit([&] {
            unrolled<4>([&](auto i) {
                Core::template wgmma<64 * PART, i != 0>(partial, a + 2 * i, b + 2 * i);
            });
        });
    }

    void start(Partial &partial, Stage &stage, int part) const {
        const int odd = lane() / 8 % 2, high = lane() / 16;
#pragma unroll
        for (uint32 &x : partial) x = 0;
#pragma unroll 2
        for (int i = 0; i < 4; ++i) {
            uint32 a[4], b[4];
            fragment<false>(a, stage.a[warp / 4], warp % 4 * 2 + odd, 2 * i + high);
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                fragment<false>(b, stage.b[part], j * 2 + high, 2 * i + odd);
                Core::mma(&partial[8 * j], a, b[0], b[1]);
                Core::mma(&partial[8 * j + 4], a, b[2], b[3]);
            }
        }
    }

    // Each of these adds so many k-tiles, and gives the last one's stage, which it keeps if DEFERS.
    uint32 add_in_turn(float *total, uint32 count) {
        uint32 stage;
#pragma unroll 1
        for (; count; --count) {
            stage = next_stage();
            unrolled<PARTS>([&](auto part) {
                Partial partial;
                start(partial, storage().stages[stage], part);
                const PromotionOf<part> promotion(storage().scales[stage], warp);
                if constexpr (IS_ASYNC) wgmma_wait(partial);
                if constexpr (part == PARTS - 1) release(stage, !DEFERS || count > 1);
                promotion.add(total, partial);
            });
        }
        return stage;
    }

    // The other warpgroup's wgmma lasts little longer than a promotion, and makes shared memory slow
    // to answer. So the next stage is waited for, and all scales are read, while its own runs.
    uint32 add_in_halves(float *total, uint32 count) {
        uint32 stage = next_stage(), own;
        PromotionOf<0> next(storage().scales[stage], warp);
#pragma unroll 1
        for (; count; --count) {
            Partial partial;
            start(partial, storage().stages[own = stage], 0);
            const PromotionOf<0> first = next;
            const PromotionOf<1> second(storage().scales[own], warp);
            wgmma_wait(partial), first.add(total, partial);
            start(partial, storage().stages[own], 1);
            if (count > 1) stage = next_stage();
            next = {storage().scales[stage], warp};
            wgmma_wait(partial), release(own, !DEFERS || count > 1), second.add(total, partial);
        }
        return own;
    }

    uint32 add_overlapped(float *total, uint32 count) {
        Partial even, odd;
        uint32 stage = next_stage();
        const auto add = [&](Partial &partial, Partial &next, auto has_next) {
            const uint32 own = stage;
            const PromotionOf<0> promotion(storage().scales[own], warp);
            if constexpr (has_next) start(next, storage().stages[stage = next_stage()], 0);
            wgmma_wait<has_next>(partial);
            release(own, !DEFERS || has_next);
            promotion.add(total, partial);
        };
        start(even, storage().stages[stage], 0);
#pragma unroll 1
        for (; count > 2; count -= 2) add(even, odd, Int<1>()), add(odd, even, Int<1>());
        if (count == 2) add(even, odd, Int<1>()), add(odd, even, Int<0>());
        else add(even, odd, Int<0>());
        return stage;
    }

    void multiply(float (&total)[ACCUMULATORS], const Args &, const Work &, uint32 first,
                  uint32 last) {
#pragma unroll
        for (float &x : total) x = 0;
        if (first == last) return;
        [[maybe_unused]] uint32 stage;
        if constexpr (OVERLAPS) stage = add_overlapped(total, last - first);
        else if constexpr (IS_ASYNC && PARTS == 2) stage = add_in_halves(total, last - first);
        else stage = add_in_turn(total, last - first);
        if constexpr (DEFERS) {
#pragma unroll
            for (int i = 0; i < ACCUMULATORS; ++i) total[i] *= storage().scales[stage].of_column(i);
            release(stage);
        }
    }
};

} // namespace blasplan
