// The mainloop for packed weights. Consumers dequantize them in registers, to the type of the
// activations, so they are never written out.

#pragma once

#include "gemm/gemm.cuh"
#include "gemm/mixed_input/loaders.cuh"
#include "gemm/mixed_input/multiply.cuh"
#include "gemm/mixed_input/scales.cuh"

namespace blasplan {

template <class S, MixedInputConfig C, class A, class Indices, class W> struct MixedInputMainloop {
    using L = Layout<S, C, A, W>;
    using Scheduler = S;
    using Args = S::Args;
    using Work = S::Work;
    using Storage = L::Storage;
    using Activations = Either<Indices::present, GatheredRows<L, Indices>, ConsecutiveRows<L>>;
    static constexpr int WARPS = L::WARPS, ACCUMULATORS = L::TILE_M / 2, K_GROUPS = C.k_groups;
    using Sum = float;
    static constexpr bool IS_TRANSPOSED = true, IS_TALL = L::TILE_M > 128;
    static constexpr int CONSUMER_REGISTERS = IS_TALL * (S::CONFIG.is_stream_k ? 216 : 208);
    static constexpr int PRODUCER_REGISTERS = IS_TALL * (3 * 168 - 2 * CONSUMER_REGISTERS);
    static constexpr bool USES_TMA = C.a_by_tma || C.codes_by_tma;

    static Storage &storage() { return L::storage(); }

    // A few rows of activations come with their weights.
    static auto &pipeline_of_a() {
        if constexpr (L::HAS_A_PIPELINE) return storage().activations;
        else return storage().weights;
    }

    static void init() {
        if (threadIdx.x == 0)
            storage().weights.init(C.loader_warps + C.a_warps * !L::HAS_A_PIPELINE, WARPS);
        if (threadIdx.x == 32 && L::HAS_A_PIPELINE) storage().activations.init(C.a_warps, WARPS);
        if constexpr (USES_TMA) fence_async_proxy();
    }

    // There are several loaders, so that as many stages are always in flight. Each keeps to its own
    // stages, as a barrier tells only odd phases from even ones.
    static void produce_weights(const Args &args, const TensorMaps &maps, uint32 loader) {
        // The cache may be filled before the PDL wait: what the kernel ahead writes goes there too.
        if constexpr (S::CONFIG.ragged == NO_GROUPS) {
            const Work ahead = S::first_work(args);
            for (int i = 0; i < 2; ++i)
                ScaleLoader<L>::prefetch(args, ahead, ahead.first + loader + i * C.loaders);
            CodeLoader<L>::prefetch(args, maps, ahead, ahead.first + loader);
        } else if constexpr (C.codes_by_tma) {
            if (loader == 0) maps.b.prefetch(), maps.b_up.prefetch();
        }
        pdl_wait();
        const auto global = [&](int half) -> float {
            using G = W::Global;
            return G::present ? flip<G>(*reinterpret_cast<float *>(args.data[G::slot + half])) : 1;
        };
        const float2 globals{global(0), global(L::HALVES - 1)};
        PipelineState<C.stages> state;
        S::each_tile(args, [&](const Args &args, const Work &work) {
#pragma unroll 1
            for (uint32 k_tile = work.first; k_tile < work.last; ++k_tile, state.advance()) {
                if (state.stage % C.loaders != loader) continue;
                ScaleLoader<L> scales;
                scales.load(args, work, k_tile);
                Barrier &full = storage().weights.wait_empty(state);
                CodeLoader<L>::load(args, maps, work, k_tile, state.stage, full);
                scales.store(args, work, k_tile, state.stage, globals);
                full.arrive();
            }
        });
    }

    static void produce_activations(const Args &args, const TensorMap &map) {
        if constexpr (C.a_by_tma) map.prefetch();
        pdl_wait();
        PipelineState<C.a_stages> state;
        S::each_tile(args, [&](const Args &args, const Work &work) {
            const Activations activations(args, work);
#pragma unroll 1
            for (uint32 k = work.first * L::TILE_K; k < work.last * L::TILE_K; k += C.a_k) {
                Barrier &full = pipeline_of_a().wait_empty(state);
                activations.load(args, map, work, k, state.stage, full);
                full.arrive(), state.advance();
            }
        });
    }

    static void produce(const Args &args, const TensorMaps &maps, uint32 producer) {
        constexpr int weight_warps = C.loaders * C.loader_warps;
        if (producer < weight_warps) produce_weights(args, maps, producer / C.loader_warps);
        if (producer - weight_warps < C.a_warps) produce_activations(args, maps.a);
        if constexpr (!C.a_by_tma || !C.codes_by_tma)
            asm volatile("cp.async.wait_all;" ::: "memory");
    }

    uint32 skipped; // K groups take the stages in turn, without regard to where a tile ends
    PipelineState<C.stages> state{skipped};
    PipelineState<C.a_stages> a_state;

    MixedInputMainloop(uint32 warp) : skipped(K_GROUPS > 1 ? warp / WARPS : 0) {
        if constexpr (W::CODES.coding == LEVELS) fill_table<L>();
    }

    // A barrier orders a thread's loads before other threads' stores, but not before TMA's. wgmma
    // needs no fence: it has waited for all that was loaded for it.
    static void finish_reading() {
        if constexpr (USES_TMA && C.instruction != WGMMA) fence_async_proxy();
    }

    // Nor does it order cp.async before wgmma's reading.
    static void start_reading() {
        if constexpr (!C.a_by_tma && C.instruction == WGMMA) fence_async_proxy();
    }

    void multiply(float (&accumulator)[ACCUMULATORS], const Args &, const Work &work, uint32 first,
                  uint32 last) {
#pragma unroll
        for (float &x : accumulator) x = 0;
        if constexpr (C.instruction == WGMMA) pin(accumulator);
        Multiplier<L> multiplier{accumulator};
        Barrier *running = storage().activations.empty; // released once the next block has started
        uint32 k_tile = first + skipped;
#pragma unroll 1
        for (; k_tile < last; k_tile += K_GROUPS, state.advance(K_GROUPS)) {
            Barrier &empty = storage().weights.wait_full(state);
            if constexpr (!L::HAS_A_PIPELINE) start_reading();
            Decoder<L> weights(state.stage);
#pragma unroll
            for (int block = 0; block < L::TILE_K / K_BLOCK; ++block) {
                if constexpr (L::HAS_A_PIPELINE) {
                    Barrier &next = storage().activations.wait_full(a_state);
                    start_reading();
                    multiplier.add(weights, block, storage().a[a_state.stage], 0, work.rows);
                    finish_reading();
                    running->arrive(block || k_tile > first);
                    running = &next, a_state.advance();
                } else {
                    multiplier.add(weights, block, storage().a[state.stage],
                                   block * K_BLOCK / L::PANEL_K, work.rows);
                }
            }
            if constexpr (!L::HAS_A_PIPELINE) multiplier.wait(), finish_reading();
            empty.arrive();
        }
        skipped = k_tile - last;
        multiplier.finish();
        if constexpr (L::HAS_A_PIPELINE) running->arrive(first < last);
    }
};

} // namespace blasplan
