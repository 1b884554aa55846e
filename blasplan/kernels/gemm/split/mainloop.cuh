// The split-precision mainloop: float32 and complex64 as sums of bfloat16 products.
//
// Consumers split their rows of `a` in registers, and producers split `b` into shared memory.
// Tensor cores truncate as they add. So the product of the largest pieces is promoted after each
// k-tile, and the smaller products, the corrections, are summed apart from it.

#pragma once

#include "gemm/gemm.cuh"
#include "gemm/split/producers.cuh"
#include "gemm/split/special.cuh"

namespace blasplan {

template <class S, SplitConfig C, class... Arrays> struct SplitMainloop {
    using L = SplitLayout<S, C, Arrays...>;
    using Scheduler = S;
    using Args = S::Args;
    using Work = S::Work;
    using Storage = L::Storage;
    using Core = TensorCore<bfloat16>;
    using PanelsOfA = L::PanelsOfA;
    using PiecesOfA = uint32[C.pieces][2][4]; // a lane's fragment for each step
    using PiecesOfB = L::PiecesOfB;
    static constexpr int COLUMNS = L::COLUMNS;

    using Sum = PanelsOfA::A::Type;
    static constexpr int WARPS = S::TILE.m / 16, ACCUMULATORS = COLUMNS / 2, K_GROUPS = 1;
    static constexpr bool IS_TRANSPOSED = false, IS_ASYNC = C.instruction == WGMMA;
    // Loaders that find groups or gather rows need more registers than the splitters.
    static constexpr bool LOADS_MORE = S::CONFIG.ragged != NO_GROUPS || L::IS_GATHERED;
    static constexpr int PRODUCER_REGISTERS = 40 * IS_ASYNC;
    static constexpr int CONSUMER_REGISTERS = (LOADS_MORE ? 208 : 216) * IS_ASYNC;
    using Accumulator = float[ACCUMULATORS];

    static Storage &storage() { return L::storage(); }

    static void init() {
        if (threadIdx.x == 0) storage().pipeline.init(4, WARPS);
        if (threadIdx.x < C.loaded_stages) storage().loaded[threadIdx.x].init(C.loader_warps);
        if constexpr (C.a.method == TMA || C.b.method == TMA) fence_async_proxy();
    }

    static void produce(const Args &args, const TensorMaps &maps, uint32 producer) {
        if (producer < 4) return Splitter<L>().run(args);
        if constexpr (IS_ASYNC && LOADS_MORE) asm volatile("setmaxnreg.inc.sync.aligned.u32 56;");
        if (producer < 4 + C.loader_warps) load_operands<L>(args, maps);
    }

    const uint32 warp;
    const uint32 own = kept(PanelsOfA::offset(16 * warp + lane() / 4, L::k_of(lane() % 4, 0)));
    PipelineState<L::A_STAGES> of_a;
    PipelineState<C.split_stages> state;

    SplitMainloop(uint32 warp) : warp(warp) {}

    // For each step, a piece of the lane's upper row and one of its lower.
    void load_a(float (&x)[2][2][4]) const {
        const uint32 at = own + of_a.stage * sizeof(*storage().a);
#pragma unroll
        for (int i = 0; i < 4; ++i)
            PanelsOfA::load(x[i / 2][i % 2], *storage().a, at, i % 2 * 8, L::k_of(0, i / 2));
    }

    static void split_a(PiecesOfA &pieces, const float (&x)[2][2][4]) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const float *two = x[i / 4][i % 2] + (i & 2);
            uint32 pairs[C.pieces];
            split(pairs, two[0], two[1]);
#pragma unroll
            for (int j = 0; j < C.pieces; ++j) pieces[j][i / 4][i % 4] = pairs[j];
        }
        // Or some of this would come between the wgmma, and make them synchronous.
#pragma unroll
        for (int i = 0; i < 8 * C.pieces; ++i)
            asm volatile("" : "+r"(pieces[i / 8][i / 4 % 2][i % 4]));
    }

    // Those that reach the last digit of the pieces, the smallest first.
    static void each_correction(auto multiply) {
#pragma unroll
        for (int sum = C.pieces - 1; sum; --sum)
#pragma unroll
            for (int of_a = 0; of_a <= sum; ++of_a) multiply(of_a, sum - of_a);
    }

    static void promote(float &total, float partial) {
        total = fmaf(partial, 1 / (SPLIT_SCALE * SPLIT_SCALE), total);
    }

    // There are registers to promote half of the columns at a time. One step's corrections run
    // meanwhile.
    static void by_wgmma(Accumulator &total, Accumulator &corrections, const PiecesOfA &a,
                         PiecesOfB &pieces) {
        const uint64 b = wgmma_descriptor<64>(in_shared(pieces));
        constexpr int PIECE = sizeof(*pieces) / 16, STEP = 2; // as descriptors count
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            float partial[ACCUMULATORS / 2];
            wgmma_commit([&] {
                Core::template wgmma<COLUMNS / 2, false>(partial, a[0][0], b + i * PIECE / 2);
                Core::template wgmma<COLUMNS / 2>(partial, a[0][1], b + i * PIECE / 2 + STEP);
            });
            each_correction([&](int of_a, int of_b) {
                Core::template wgmma<COLUMNS>(corrections, a[of_a][i], b + of_b * PIECE + i * STEP);
            });
            asm volatile("wgmma.commit_group.sync.aligned;");
            wgmma_wait<1>(partial);
#pragma unroll
            for (int j = 0; j < ACCUMULATORS / 2; ++j)
                promote(total[i * ACCUMULATORS / 2 + j], partial[j]);
            pin(total);
        }
    }

    // With fewer registers, the corrections are promoted after each k-tile too. The loop takes 16
    // columns at a time, and rotates the totals, or the assembler would load all columns at once.
    static void by_mma(Accumulator &total, const PiecesOfA &a, PiecesOfB &pieces) {
#pragma unroll 1
        for (int left = 0; left < COLUMNS; left += 16) {
            float partial[8] = {}, corrections[8] = {};
#pragma unroll
            for (int j = 0; j < 2; ++j) {
                uint32 b[C.pieces][4];
#pragma unroll
                for (int i = 0; i < C.pieces; ++i)
                    ldmatrix<false>(
                        b[i], in_shared(pieces[i].piece(left + 8 * j + lane() % 8, lane() / 8)));
#pragma unroll
                for (int step = 0; step < 2; ++step) {
                    const auto add = [&](float *sums, int of_a, int of_b) {
                        Core::mma(sums + 4 * j, a[of_a][step], b[of_b][2 * step],
                                  b[of_b][2 * step + 1]);
                    };
                    add(partial, 0, 0);
                    each_correction([&](int of_a, int of_b) { add(corrections, of_a, of_b); });
                }
            }
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                float first = total[i];
                promote(first, partial[i] + corrections[i]);
#pragma unroll
                for (int j = i; j < ACCUMULATORS; j += 8)
                    total[j] = j + 8 < ACCUMULATORS ? total[j + 8] : first;
            }
        }
        // A barrier does not order these loads before TMA's next stores.
        if constexpr (C.a.method == TMA) fence_async_proxy();
    }

    void multiply(Accumulator &total, const Args &args, const Work &work, uint32 first,
                  uint32 last) {
        Accumulator corrections = {};
#pragma unroll
        for (float &x : total) x = 0;
        if constexpr (IS_ASYNC) pin(corrections);
        auto &pipeline = storage().pipeline;
        Barrier *running = pipeline.empty; // released once its wgmma are done
#pragma unroll 1
        for (uint32 n = first; n < last; ++n, of_a.advance(), state.advance()) {
            Barrier &empty = pipeline.wait_full(state);
            float x[2][2][4];
            PiecesOfA a;
            load_a(x);
            if constexpr (IS_ASYNC) wgmma_wait(corrections), pipeline.arrive(*running, n > first);
            split_a(a, x);
            if constexpr (IS_ASYNC) by_wgmma(total, corrections, a, storage().pieces[state.stage]);
            else by_mma(total, a, storage().pieces[state.stage]), pipeline.arrive(empty);
            running = &empty;
        }
        if constexpr (IS_ASYNC) {
            wgmma_wait(corrections), pipeline.arrive(*running, last > first);
#pragma unroll
            for (int i = 0; i < ACCUMULATORS; ++i) promote(total[i], corrections[i]);
        }
        const uint32 start = work.start + first * S::TILE.k;
        const uint32 end = start + min((last - first) * S::TILE.k, work.end - start);
        mend(total, PanelsOfA(args, work), typename L::PanelsOfB(args, work), warp, start, end);
    }
};

} // namespace blasplan
