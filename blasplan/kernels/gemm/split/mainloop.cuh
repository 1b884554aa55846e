// The split-precision mainloop: float32 and complex64 as sums of 16-bit products.
//
// Consumers split their rows of `a` in registers, and the producers split `b` into shared memory.

#pragma once

#include "gemm/gemm.cuh"
#include "gemm/split/producer.cuh"
#include "gemm/split/special.cuh"

namespace blasplan {

template <class S, SplitConfig C, class... Arrays> struct SplitMainloop {
    using L = SplitLayout<S, C, Arrays...>;
    using Scheduler = S;
    using Args = S::Args;
    using Work = S::Work;
    using Storage = L::Storage;
    using Piece = L::Piece;
    using Core = TensorCore<Piece>;
    using PanelsOfA = L::PanelsOfA;
    using PanelsOfB = L::PanelsOfB;
    using PiecesOfB = L::PiecesOfB;
    using AExponents = L::AExponents;
    using BExponents = L::BExponents;
    static constexpr int TILE_N = S::TILE.n, COLUMNS = L::COLUMNS, PIECES = C.pieces;
    using PiecesOfA = uint32[PIECES][2][4];

    using Sum = PanelsOfA::A::Type;
    static constexpr int WARPS = S::TILE.m / 16, ACCUMULATORS = COLUMNS / 2, K_GROUPS = 1;
    static constexpr bool IS_TRANSPOSED = false, IS_ASYNC = C.instruction == WGMMA;
    static constexpr bool THREE = C.trial & 8, LONG = C.trial & 16, STAGGERS = C.trial & 4;
    static constexpr int PRODUCER_REGISTERS = 48 * IS_ASYNC, CONSUMER_REGISTERS = 208 * IS_ASYNC;

    static Storage &storage() { return L::storage(); }

    static void init() {
        if (threadIdx.x == 0) storage().pipeline.init(4, WARPS, 1);
        if (threadIdx.x < C.loaded_stages) storage().loaded[threadIdx.x].init(C.loader_warps);
        if constexpr (C.a.method == TMA || C.b.method == TMA) fence_async_proxy();
    }

    static void produce(const Args &args, const TensorMaps &maps, uint32 producer) {
        if (producer < 4) {
            if constexpr (C.trial & 64) asm volatile("setmaxnreg.inc.sync.aligned.u32 64;");
            Splitter<L>().run(args);
        } else {
            if constexpr (C.trial & 64) asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
            if (producer < 4 + C.loader_warps) load_operands<L>(args, maps);
        }
    }

    const uint32 warp;
    const uint32 own = kept(PanelsOfA::offset(16 * warp + lane() / 4, L::k_of(lane() % 4, 0)));
    PipelineState<L::A_STAGES> a_state;
    PipelineState<C.split_stages> state;

    // The two warpgroups take turns on the tensor cores, and split and promote in between.
    static constexpr bool TAKES_TURNS = IS_ASYNC && C.trial & 1;
    void wait_turn() const {
        if constexpr (TAKES_TURNS) asm volatile("bar.sync %0, 256;" ::"r"(3 + warp / 4));
    }
    void end_turn() const {
        if constexpr (TAKES_TURNS) asm volatile("bar.arrive %0, 256;" ::"r"(4 - warp / 4));
    }

    SplitMainloop(uint32 warp) : warp(warp) {
        if (warp >= 4) end_turn();
    }

    // A lane's part of a k-tile: for each step, a piece of its upper row and one of its lower.
    struct KTile {
        float x[2][2][4];
        uint32 stage;
    };

    void load(KTile &tile) {
        storage().pipeline.wait_full(state), tile.stage = state.stage;
#pragma unroll
        for (int i = 0; i < 4; ++i)
            PanelsOfA::load(tile.x[i / 2][i % 2], *storage().a, own + a_state.stage * sizeof(*storage().a),
                            i % 2 * 8, L::k_of(0, i / 2));
        a_state.advance(), state.advance();
    }

    static void split_a(PiecesOfA &pieces, const KTile &tile, int step, const int (&exponents)[2]) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float *x = tile.x[step][i % 2] + i / 2 * 2;
            uint32 pairs[PIECES];
            split<Piece>(pairs, x[0], x[1], exp2_of(exponents[i % 2]));
#pragma unroll
            for (int j = 0; j < PIECES; ++j) pieces[j][step][i] = pairs[j];
        }
#pragma unroll
        for (int i = 0; i < 4 * PIECES; ++i) asm volatile("" : "+r"(pieces[i / 4][step][i % 4]));
    }

    // The products that are not below the last digit of the largest, but for that one, rising.
    static void each_correction(auto multiply) {
        unrolled<PIECES *(PIECES - 1)>([&](auto n) {
            constexpr int sum = PIECES - 1 - n / PIECES, of_a = n % PIECES;
            if constexpr (of_a <= sum) multiply(n, of_a, sum - of_a);
        });
    }

    static void promote(float &total, float partial) {
        constexpr float scale = BExponents::present ? 1 : 1 / power_of_two(2 * BFLOAT16_EXPONENT);
        total = fmaf(partial, scale, total);
    }

    template <bool ADDS>
    static void correct(float (&sums)[ACCUMULATORS], const PiecesOfA &a, uint64 b, int step) {
        each_correction([&](auto n, int of_a, int of_b) {
            Core::template wgmma<COLUMNS, ADDS || n != 0>(sums, a[of_a][step], b + of_b * COLUMNS * 4 + 2 * step);
        });
    }

    template <int COUNT>
    void by_wgmma(float (&accumulator)[ACCUMULATORS], KTile &tile, const int (&exponents)[2], bool has_next) {
        PiecesOfA a[COUNT];
        uint64 b[COUNT];
        Barrier *empty[COUNT];
        float partial[ACCUMULATORS];
        unrolled<COUNT>([&](auto i) {
            b[i] = wgmma_descriptor<64>(in_shared(storage().pieces[tile.stage])), empty[i] = &storage().pipeline.empty[tile.stage];
            split_a(a[i], tile, 0, exponents);
            if (!STAGGERS) split_a(a[i], tile, 1, exponents);
            if (i == 0) wait_turn();
            asm volatile("wgmma.fence.sync.aligned;");
            correct<i != 0>(partial, a[i], b[i], 0);
            if (STAGGERS) {
                split_a(a[i], tile, 1, exponents);
                asm volatile("wgmma.fence.sync.aligned;");
            }
            correct<true>(partial, a[i], b[i], 1);
            if (i + 1 < COUNT) load(tile);
        });
        unrolled<2 * COUNT>([&](auto i) { Core::template wgmma<COLUMNS>(partial, a[i / 2][0][i % 2], b[i / 2] + i % 2 * 2); });
        asm volatile("wgmma.commit_group.sync.aligned;");
        end_turn();
        if (has_next) load(tile);
        else tile = {};
        wgmma_wait(partial);
#pragma unroll
        for (int i = 0; i < COUNT; ++i) empty[i]->arrive_as_warp();
#pragma unroll
        for (int i = 0; i < ACCUMULATORS; ++i) promote(accumulator[i], partial[i]);
    }

    void by_three(float (&accumulator)[ACCUMULATORS], float (&corrections)[ACCUMULATORS], KTile &tile,
                  const int (&exponents)[2], bool is_first) {
        Barrier &running = storage().pipeline.empty[tile.stage];
        load(tile);
        wgmma_wait(corrections);
        __syncwarp(), running.arrive(is_elected() && !is_first);
        const uint64 b = wgmma_descriptor<64>(in_shared(storage().pieces[tile.stage]));
        PiecesOfA a;
        split_a(a, tile, 0, exponents), split_a(a, tile, 1, exponents);
        wait_turn();
        unrolled<2>([&](auto half) {
            float partial[ACCUMULATORS / 2];
            wgmma_commit([&] {
                Core::template wgmma<COLUMNS / 2, false>(partial, a[0][0], b + half * COLUMNS * 2);
                Core::template wgmma<COLUMNS / 2>(partial, a[0][1], b + half * COLUMNS * 2 + 2);
            });
            correct<true>(corrections, a, b, half);
            asm volatile("wgmma.commit_group.sync.aligned;");
            if (half) end_turn();
            asm volatile("wgmma.wait_group.sync.aligned 1;");
            pin(partial);
#pragma unroll
            for (int i = 0; i < ACCUMULATORS / 2; ++i) promote(accumulator[half * ACCUMULATORS / 2 + i], partial[i]);
            pin(accumulator);
        });
    }

    void by_mma(float (&accumulator)[ACCUMULATORS], KTile &tile, const int (&exponents)[2]) {
        PiecesOfA a;
        load(tile), split_a(a, tile, 0, exponents), split_a(a, tile, 1, exponents);
#pragma unroll
        for (int left = 0; left < COLUMNS; left += 8) {
            uint32 b[PIECES][4];
#pragma unroll
            for (int i = 0; i < PIECES; ++i)
                ldmatrix<false>(b[i], in_shared(storage().pieces[tile.stage][i].piece(lane() % 8, lane() / 8)) + 64 * left);
            float partial[4] = {}, corrections[2][4] = {};
#pragma unroll
            for (int step = 0; step < 2; ++step) {
                Core::mma(partial, a[0][step], b[0][2 * step], b[0][2 * step + 1]);
                each_correction([&](auto, int of_a, int of_b) {
                    Core::mma(corrections[step], a[of_a][step], b[of_b][2 * step], b[of_b][2 * step + 1]);
                });
            }
#pragma unroll
            for (int i = 0; i < 4; ++i)
                promote(accumulator[left / 2 + i], partial[i] + (corrections[0][i] + corrections[1][i]));
        }
        if constexpr (C.a.method == TMA) fence_async_proxy();
        storage().pipeline.empty[tile.stage].arrive_as_warp();
    }

    // In two factors, as one might be out of range where the result is not.
    static void unscale(float (&accumulator)[ACCUMULATORS], const int (&exponents)[2],
                        const Args &args, const Work &work) {
#pragma unroll
        for (int i = 0; i < ACCUMULATORS; ++i) {
            const uint32 column = i / 4 * 8 % TILE_N + lane() % 4 * 2 + i % 2;
            const int exponent = -exponents[i / 2 % 2] - exponent_at<BExponents, 1>(args, work, column);
            accumulator[i] = accumulator[i] * exp2_of(exponent >> 1) * exp2_of(exponent + 1 >> 1);
        }
    }

    void multiply(float (&accumulator)[ACCUMULATORS], const Args &args, const Work &work,
                  uint32 first, uint32 last) {
        const uint32 top = 16 * warp + lane() / 4;
        const int exponents[] = {exponent_at<AExponents, 0>(args, work, top),
                                 exponent_at<AExponents, 0>(args, work, top + 8)};
#pragma unroll
        for (float &x : accumulator) x = 0;
        KTile tile;
        tile.stage = 0;
        if (IS_ASYNC && !THREE && first < last) load(tile);
        if constexpr (!IS_ASYNC) {
#pragma unroll 1
            for (uint32 n = first; n < last; ++n) by_mma(accumulator, tile, exponents);
        } else if constexpr (THREE) {
            float corrections[ACCUMULATORS] = {};
            pin(corrections);
#pragma unroll 1
            for (uint32 n = first; n < last; ++n) by_three(accumulator, corrections, tile, exponents, n == first);
            wgmma_wait(corrections);
            __syncwarp(), storage().pipeline.empty[tile.stage].arrive(is_elected() && first < last);
#pragma unroll
            for (int i = 0; i < ACCUMULATORS; ++i) promote(accumulator[i], corrections[i]);
        } else {
            uint32 n = last - first;
            if constexpr (LONG) {
#pragma unroll 1
                for (; n > 1; n -= 2) by_wgmma<2>(accumulator, tile, exponents, n > 2);
            }
#pragma unroll 1
            for (; n; --n) by_wgmma<1>(accumulator, tile, exponents, n > 1);
        }
        if constexpr (BExponents::present) unscale(accumulator, exponents, args, work);
        const uint32 start = work.start + first * S::TILE.k;
        mend(accumulator, PanelsOfA(args, work), PanelsOfB(args, work), warp, start,
             start + min((last - first) * S::TILE.k, work.end - start));
    }
};

} // namespace blasplan
