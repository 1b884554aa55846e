// The mainloop for two K-major operands of FP8 or of int8. The tensor cores keep few bits of an FP8
// sum, so that of each k-tile is promoted: added to a float32 total, under the scales of its row
// and its column. While one warpgroup promotes, the tensor cores serve the other.

#pragma once

#include "common/mma.cuh"
#include "gemm/block_scaled/loader.cuh"
#include "gemm/gemm.cuh"

namespace blasplan {

struct BlockScaledConfig {
    Instruction instruction;
    int stages, producer_registers, consumer_registers;
    int multicast; // the blocks of a cluster, which lie along M and share the loading of `b`
    int a_rows;    // of each panel that TMA loads, as it is slow to fill in those past the end
    ScaleBlock a_block, b_block;
    int experiment;
    Loading a, b;
};

template <class S, BlockScaledConfig C, class A, class B, class AIndex, class BIndex, class AScales,
          class BScales>
struct BlockScaledMainloop {
    using Scheduler = S;
    using Args = S::Args;
    using Work = S::Work;
    using Core = TensorCore<typename A::Type, typename B::Type>;
    static constexpr bool SCALES_COLUMNS = C.b_block.rows % 64; // or else whole panels
    static constexpr bool DEFERS_COLUMNS = SCALES_COLUMNS && C.b_block.k == 0; // to the end of K
    static constexpr bool TAKES_TURNS = C.experiment & 1;
    using PanelsOfA = Panels<S, 0, A, AIndex, C.a>;
    using PanelsOfB = Panels<S, 1, B, BIndex, C.b>;
    using LoaderOfA = ScaledLoader<PanelsOfA, AScales, C.a_block, 1, C.a_rows>;
    using LoaderOfB =
        ScaledLoader<PanelsOfB, BScales, C.b_block, SCALES_COLUMNS ? 1 : 64, 64, C.multicast>;

    using Sum = float;
    static constexpr int WARPS = S::TILE.m / 16, ACCUMULATORS = S::TILE.n / 2, K_GROUPS = 1;
    static constexpr bool IS_TRANSPOSED = false;
    static constexpr int PRODUCER_REGISTERS = C.producer_registers;
    static constexpr int CONSUMER_REGISTERS = C.consumer_registers;

    // The registers hold a partial sum for so many of a tile's panels.
    static constexpr int PART = C.instruction == WGMMA && PanelsOfB::COUNT > 1 ? 2 : 1;
    static constexpr int PARTS = PanelsOfB::COUNT / PART;
    using Partial = uint32[32 * PART];

    struct Stage {
        Panel a[PanelsOfA::COUNT], b[PanelsOfB::COUNT];
    };
    struct Scales {
        alignas(16) float a[LoaderOfA::COUNT], b[LoaderOfB::COUNT];
    };
    struct Storage {
        Stage stages[C.stages];
        Scales scales[C.stages];
        Pipeline<C.stages> pipeline;
    };
    static Storage &storage() { return shared<Storage>(); }

    static void init() {
        if (threadIdx.x == 0) storage().pipeline.init(4, WARPS, (C.multicast - 1) * WARPS);
        if constexpr (C.a.method == TMA || C.b.method == TMA) fence_async_proxy();
        if constexpr (C.multicast > 1) sync_cluster<true>();
    }

    static void produce(const Args &args, const TensorMaps &maps, uint32 producer) {
        PipelineState<C.stages> state;
        each_k_tile<S, LoaderOfA, LoaderOfB>(args, maps, [&](auto &a, auto &b, uint32 k) {
            Barrier &full = storage().pipeline.wait_empty(state);
            Stage &stage = storage().stages[state.stage];
            Scales &scales = storage().scales[state.stage];
            b.start(stage.b, maps, k, full, producer), a.start(stage.a, maps, k, full, producer);
            b.start_scales(scales.b, k), a.start_scales(scales.a, k);
            full.expect_cp_async(), full.arrive();
            state.advance();
        });
        // This block's barriers must outlast the arrivals from the other.
        for (int i = 0; i < C.stages * (C.multicast > 1); ++i, state.advance())
            storage().pipeline.wait_empty(state);
    }

    const uint32 warp;
    PipelineState<C.stages> state;

    BlockScaledMainloop(uint32 warp) : warp(warp) {
        if (TAKES_TURNS && warp / 4 == WARPS / 4 - 1) pass_turn();
    }

    // Otherwise the warpgroups would fall into step, and all promote at once.
    void wait_turn() const {
        if constexpr (TAKES_TURNS) asm volatile("bar.sync %0, 256;" ::"r"(2 + warp / 4));
    }
    void pass_turn() const {
        if constexpr (TAKES_TURNS)
            asm volatile("bar.arrive %0, 256;" ::"r"(2 + (warp / 4 + 1) % (WARPS / 4)));
    }

    void start_wgmma(Partial &partial, Stage &stage, int part, const uint32 (&x)[4][4]) const {
        const uint64 a = wgmma_descriptor(in_shared(&stage.a[warp / 4])),
                     b = wgmma_descriptor(in_shared(stage.b)) + part * PART * sizeof(Panel) / 16;
        wait_turn();
        wgmma_commit([&] {
            unrolled<4>([&](auto i) {
                if constexpr (C.experiment & 2) Core::template wgmma<64 * PART, i != 0>(partial, x[i], b + 2 * i);
                else Core::template wgmma<64 * PART, i != 0>(partial, a + 2 * i, b + 2 * i);
                if constexpr (i == 2 && C.experiment & 8) pass_turn();
            });
        });
        if constexpr (!(C.experiment & 8)) pass_turn();
    }

    void by_mma(Partial &partial, Stage &stage, int part) const {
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

    // A k-tile's sum of int8 products is under 2^22, and needs no slow conversion.
    static float as_float(uint32 sum) {
        if constexpr (same<typename A::Type, int8>) return from_word(sum + word_of(WHOLE)) - WHOLE;
        else return from_word(sum);
    }

    // Of a lane's two columns among these eight.
    static float2 scales_of_columns(const Scales &scales, int eight) {
        if constexpr (!SCALES_COLUMNS) return {scales.b[eight / 8], scales.b[eight / 8]};
        else return reinterpret_cast<const float2 *>(scales.b)[4 * eight + lane() % 4];
    }

    // The scale of each element of a partial sum, found while the tensor cores work on that.
    struct Factors {
        float of[32 * PART];

        Factors(const Scales &scales, int part, uint32 warp) {
            const float *upper = &scales.a[16 * warp + lane() / 4];
#pragma unroll
            for (int i = 0; i < 32 * PART; ++i) {
                const float2 two = scales_of_columns(scales, 8 * PART * part + i / 4);
                of[i] = upper[i / 2 % 2 * 8] * (DEFERS_COLUMNS ? 1 : i % 2 ? two.y : two.x);
            }
            if constexpr (SCALES_COLUMNS && !DEFERS_COLUMNS) pin(of);
        }

        void promote(float *totals, const Partial &partial) const {
            auto &total = *reinterpret_cast<float(*)[32 * PART]>(totals);
#pragma unroll
            for (int i = 0; i < 32 * PART; ++i) total[i] = fmaf(as_float(partial[i]), of[i], total[i]);
            pin(total); // or the next partial sum would need registers of its own
        }
    };

    static void release(Barrier &empty) {
        // A barrier does not order ldmatrix before TMA's next stores.
        if constexpr (C.instruction == MMA && (C.a.method == TMA || C.b.method == TMA))
            fence_async_proxy();
        empty.arrive();
        if constexpr (C.multicast > 1) empty.arrive_in_block(blockIdx.x % 2 ^ 1, lane() == 0);
    }

    void take_stage(uint32 (&x)[4][4]) {
        storage().pipeline.wait_full(state);
        if constexpr (C.instruction == WGMMA && (LoaderOfA::COPIES || LoaderOfB::COPIES))
            fence_async_proxy();
        if constexpr (C.experiment & 2) for (int i = 0; i < 4; ++i)
            fragment<false>(x[i], storage().stages[state.stage].a[warp / 4], warp % 4 * 2 + lane() / 8 % 2, 2 * i + lane() / 16);
    }

    void multiply(float (&total)[ACCUMULATORS], const Args &, const Work &, uint32 first,
                  uint32 last) {
#pragma unroll
        for (float &x : total) x = 0;
        if (first == last) return;
        uint32 x[4][4];
        if constexpr (C.experiment & 4) {
            Partial even, odd;
            const auto step = [&](Partial &now, Partial &next, auto has_next) {
                const uint32 stage = state.stage;
                const Factors factors(storage().scales[stage], 0, warp);
                state.advance();
                if constexpr (has_next) take_stage(x), start_wgmma(next, storage().stages[state.stage], 0, x);
                wgmma_wait<has_next>(now);
                release(storage().pipeline.empty[stage]);
                factors.promote(total, now);
            };
            take_stage(x), start_wgmma(even, storage().stages[state.stage], 0, x);
            uint32 left = last - first;
#pragma unroll 1
            for (; left > 2; left -= 2) step(even, odd, Int<1>()), step(odd, even, Int<1>());
            if (left == 2) step(even, odd, Int<1>()), step(odd, even, Int<0>());
            else step(even, odd, Int<0>());
            return;
        }
        if constexpr (C.experiment & 2) take_stage(x);
        uint32 stage;
#pragma unroll 1
        for (uint32 left = last - first; left; --left) {
            if constexpr (!(C.experiment & 2)) take_stage(x);
            stage = state.stage, state.advance();
            unrolled<PARTS>([&](auto part) {
                Partial partial;
                if constexpr (C.instruction == MMA) by_mma(partial, storage().stages[stage], part);
                else start_wgmma(partial, storage().stages[stage], part, x);
                const Factors factors(storage().scales[stage], part, warp);
                if constexpr (C.instruction == WGMMA) wgmma_wait(partial);
                if (part == PARTS - 1 && (!DEFERS_COLUMNS || left > 1))
                    release(storage().pipeline.empty[stage]);
                if (part == PARTS - 1 && C.experiment & 2 && left > 1) take_stage(x);
                factors.promote(total + 32 * PART * part, partial);
            });
        }
        if constexpr (DEFERS_COLUMNS) {
#pragma unroll
            for (int i = 0; i < ACCUMULATORS; i += 2) {
                const float2 two = scales_of_columns(storage().scales[stage], i / 4);
                total[i] *= two.x, total[i + 1] *= two.y;
            }
            release(storage().pipeline.empty[stage]);
        }
    }
};

} // namespace blasplan
