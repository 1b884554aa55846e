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
    using PanelsOfA = Panels<S, 0, A, AIndex, C.a>;
    using PanelsOfB = Panels<S, 1, B, BIndex, C.b>;
    using LoaderOfA = ScaledLoader<PanelsOfA, AScales, C.a_block, 1>;
    using LoaderOfB =
        ScaledLoader<PanelsOfB, BScales, C.b_block, SCALES_COLUMNS ? 1 : 64, C.multicast>;

    using Sum = float;
    static constexpr int WARPS = S::TILE.m / 16, ACCUMULATORS = S::TILE.n / 2, K_GROUPS = 1;
    static constexpr bool IS_TRANSPOSED = false;
    static constexpr int PRODUCER_REGISTERS = C.producer_registers;
    static constexpr int CONSUMER_REGISTERS = C.consumer_registers;

    // The registers hold a partial sum for so many of a tile's panels.
    static constexpr int PART = C.instruction == WGMMA && PanelsOfB::COUNT > 1 && C.experiment != 2 ? 2 : 1;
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

    BlockScaledMainloop(uint32 warp) : warp(warp) {}

    void start_wgmma(Partial &partial, Stage &stage, int part, const uint32 (&x)[4][4]) const {
        const uint64 a = wgmma_descriptor(in_shared(&stage.a[warp / 4])),
                     b = wgmma_descriptor(in_shared(stage.b)) + part * PART * sizeof(Panel) / 16;
        wgmma_commit([&] {
            unrolled<4>([&](auto i) {
                if constexpr (C.experiment) Core::template wgmma<64 * PART, i != 0>(partial, x[i], b + 2 * i);
                else Core::template wgmma<64 * PART, i != 0>(partial, a + 2 * i, b + 2 * i);
            });
        });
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

    // `of_columns` gives the scales of a lane's two in every eight.
    static void promote(float *total, const Partial &partial, float2 of_rows, auto of_columns) {
#pragma unroll
        for (int j = 0; j < 8 * PART; ++j) {
            const float2 two = of_columns(j);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const float scale = (i / 2 ? of_rows.y : of_rows.x) * (i % 2 ? two.y : two.x);
                total[4 * j + i] = fmaf(as_float(partial[4 * j + i]), scale, total[4 * j + i]);
            }
        }
    }

    static void release(Barrier &empty) {
        // A barrier does not order ldmatrix before TMA's next stores.
        if constexpr (C.instruction == MMA && (C.a.method == TMA || C.b.method == TMA))
            fence_async_proxy();
        empty.arrive();
        if constexpr (C.multicast > 1) empty.arrive_in_block(blockIdx.x % 2 ^ 1, lane() == 0);
    }

    void multiply(float (&total)[ACCUMULATORS], const Args &, const Work &, uint32 first,
                  uint32 last) {
#pragma unroll
        for (float &x : total) x = 0;
#pragma unroll 1
        for (uint32 number = first; number < last; ++number, state.advance()) {
            Barrier &empty = storage().pipeline.wait_full(state);
            Stage &stage = storage().stages[state.stage];
            const Scales &scales = storage().scales[state.stage];
            if constexpr (C.instruction == WGMMA && (LoaderOfA::COPIES || LoaderOfB::COPIES))
                fence_async_proxy();
            const float *upper = &scales.a[16 * warp + lane() / 4];
            const float2 of_rows{upper[0], upper[8]};
            uint32 x[4][4];
            if constexpr (C.experiment) for (int i = 0; i < 4; ++i)
                fragment<false>(x[i], stage.a[warp / 4], warp % 4 * 2 + lane() / 8 % 2, 2 * i + lane() / 16);
            Partial partials[2];
            if constexpr (C.experiment == 2) start_wgmma(partials[0], stage, 0, x);
            unrolled<PARTS>([&](auto part) {
                Partial &partial = partials[C.experiment == 2 ? part % 2 : 0];
                constexpr bool ahead = C.experiment == 2 && part < PARTS - 1;
                if constexpr (ahead) start_wgmma(partials[(part + 1) % 2], stage, part + 1, x);
                if constexpr (C.instruction == WGMMA && C.experiment != 2) start_wgmma(partial, stage, part, x);
                if constexpr (C.instruction == MMA) by_mma(partial, stage, part);
                const float *of_b = scales.b + part * LoaderOfB::COUNT / PARTS;
                [[maybe_unused]] const float of_panels[] = {of_b[0], of_b[PART - 1]};
                if constexpr (C.instruction == WGMMA) wgmma_wait<ahead>(partial);
                if constexpr (!SCALES_COLUMNS && part == PARTS - 1) release(empty);
                auto &own = *reinterpret_cast<float(*)[32 * PART]>(total + 32 * PART * part);
                promote(own, partial, of_rows, [&](int j) {
                    if constexpr (SCALES_COLUMNS)
                        return reinterpret_cast<const float2 *>(of_b)[4 * j + lane() % 4];
                    else return float2{of_panels[j / 8], of_panels[j / 8]};
                });
                pin(own); // or the next part would need registers of its own
            });
            if constexpr (SCALES_COLUMNS) release(empty);
        }
    }
};

} // namespace blasplan
