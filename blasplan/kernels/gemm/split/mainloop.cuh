// The split-precision mainloop: float32 and complex64 as sums of 16-bit products.
//
// Both operands are loaded as they are. Consumers split their rows of `a` in registers, and a
// warpgroup of producers splits `b` into shared memory. Tensor cores truncate as they add, so a
// k-tile's products go from the smallest to the largest, and their sum is then promoted.
//
// A complex product is a real one of twice the K and twice the columns: those for the real parts
// have (re, -im) of `b`, and those for the imaginary parts (im, re).

#pragma once

#include "gemm/gemm.cuh"
#include "gemm/panel_loader.cuh"
#include "gemm/split/pieces.cuh"
#include "gemm/split/special.cuh"

namespace blasplan {

struct SplitConfig {
    Instruction instruction;
    int pieces, a_stages, b_stages, piece_stages, loader_warps;
    int trial;
    Loading a, b;
};

template <class S, SplitConfig C, class A, class B, class AIndex, class BIndex, class Piece,
          class AExponents, class BExponents>
struct SplitMainloop {
    using Scheduler = S;
    using Args = S::Args;
    using Work = S::Work;
    using Core = TensorCore<Piece>;
    using PanelsOfA = Panels<S, 0, A, AIndex, C.a>;
    using PanelsOfB = Panels<S, 1, B, BIndex, C.b>;
    using LoaderOfA = Loader<PanelsOfA, C.loader_warps>;
    using LoaderOfB = Loader<PanelsOfB, C.loader_warps>;
    static constexpr bool IS_COMPLEX = is_complex<typename A::Type>, IS_ASYNC = C.instruction == WGMMA;
    static constexpr int TILE_N = S::TILE.n, COLUMNS = TILE_N << IS_COMPLEX, PIECES = C.pieces;
    static constexpr int PIECE = PanelsOfA::PIECE;
    static_assert(same<typename A::Type, typename B::Type>);

    using Sum = A::Type;
    static constexpr int WARPS = S::TILE.m / 16, ACCUMULATORS = COLUMNS / 2, K_GROUPS = 1;
    static constexpr bool IS_TRANSPOSED = false;
    static constexpr bool THREE = C.trial & 8, LONG = C.trial & 16, STAGGERS = C.trial & 4;
    static constexpr int PRODUCER_REGISTERS = (THREE || LONG ? 56 : 64) * IS_ASYNC, CONSUMER_REGISTERS = (256 - PRODUCER_REGISTERS) * IS_ASYNC;

    // Of a k-tile. Its 32 numbers of K are two steps of the tensor cores, each of two halves.
    using PiecesOfB = Swizzled<COLUMNS, 64>[PIECES];
    using PiecesOfA = uint32[PIECES][2][4];
    struct Storage {
        Panel a[C.a_stages][PanelsOfA::COUNT], b[C.b_stages][PanelsOfB::COUNT];
        PiecesOfB pieces[C.piece_stages];
        Pipeline<C.a_stages> of_a;
        Pipeline<C.b_stages> of_b;
        Pipeline<C.piece_stages> of_pieces;
    };
    static Storage &storage() { return shared<Storage>(); }

    // Half of the lanes take the halves of a step in the other order, where that spares the banks.
    static constexpr uint32 swap(uint32 t) { return C.a.is_mn_major && !IS_COMPLEX ? t & 2 : 0; }

    static void init() {
        if (threadIdx.x == 0) storage().of_a.init(C.loader_warps, WARPS, 1);
        if (threadIdx.x == 32) storage().of_b.init(C.loader_warps, 4, 1);
        if (threadIdx.x == 64) storage().of_pieces.init(4, WARPS, 1);
        if constexpr (C.a.method == TMA || C.b.method == TMA) fence_async_proxy();
    }

    static void load(const Args &args, const TensorMaps &maps) {
        LoaderOfA::prefetch(maps), LoaderOfB::prefetch(maps);
        pdl_wait();
        PipelineState<C.a_stages> a_state;
        PipelineState<C.b_stages> b_state;
        S::each_tile(args, [&](const Args &args, const Work &work) {
            const LoaderOfA a({args, work});
            const LoaderOfB b({args, work});
#pragma unroll 1
            for (uint32 k_tile = work.first; k_tile < work.last; ++k_tile) {
                const uint32 k = work.start + k_tile * S::TILE.k;
                storage().of_b.wait_empty(b_state);
                Barrier &full = storage().of_a.wait_empty(a_state);
                b.start(storage().b[b_state.stage], maps, k, full);
                a.start(storage().a[a_state.stage], maps, k, full);
                if (a.copies(k) || b.copies(k)) full.expect_cp_async();
                full.arrive_as_warp(), a_state.advance(), b_state.advance();
            }
        });
        LoaderOfA::close(), LoaderOfB::close();
    }

    // One step of one column: what each of the four lanes that share the column would read.
    static void split_b(PiecesOfB &pieces, const float (&x)[4][4], uint32 column, uint32 step,
                        float scale) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            uint32 pairs[4][PIECES];
#pragma unroll
            for (int t = 0; t < 4; ++t)
                split<Piece>(pairs[t], x[t][2 * half ^ swap(t)], x[t][2 * half + 1 ^ swap(t)], scale);
#pragma unroll
            for (int i = 0; i < PIECES; ++i) {
                const auto put = [&](uint32 column, auto of) {
                    *reinterpret_cast<uint4 *>(pieces[i].piece(column, 2 * step + half)) = {
                        of(pairs[0][i]), of(pairs[1][i]), of(pairs[2][i]), of(pairs[3][i])};
                };
                put(column, [](uint32 pair) { return pair ^ uint32(IS_COMPLEX) << 31; });
                if constexpr (IS_COMPLEX)
                    put(TILE_N + column, [](uint32 pair) { return __byte_perm(pair, 0, 0x1032); });
            }
        }
    }

    static void split_b(const Args &args) {
        constexpr int STEPS = TILE_N / 64; // that each thread takes
        const uint32 column = threadIdx.x % TILE_N, first = threadIdx.x % 128 / TILE_N;
        const uint32 own = PanelsOfB::offset(column, first * 4 * PIECE);
        pdl_wait();
        PipelineState<C.a_stages> loaded;
        PipelineState<C.b_stages> from;
        PipelineState<C.piece_stages> to;
        S::each_tile(args, [&](const Args &args, const Work &work) {
            const float scale = exp2_of(exponent_at<BExponents, 1>(args, work, column));
#pragma unroll 1
            for (uint32 n = work.first; n < work.last; ++n, loaded.advance(), from.advance(), to.advance()) {
                storage().of_a.wait_full(loaded);
                Barrier &full = storage().of_pieces.wait_empty(to), &empty = storage().of_b.empty[from.stage];
#pragma unroll
                for (int i = 0; i < STEPS; ++i) {
                    if (C.trial & 2 && n > 4) break;
                    float x[4][4];
#pragma unroll
                    for (int t = 0; t < 4; ++t)
                        PanelsOfB::load(x[t], storage().b[from.stage], own, 0, PIECE * piece_of_k(t, i));
                    split_b(storage().pieces[to.stage], x, column, first + i, scale);
                }
                if constexpr (IS_ASYNC || C.b.method == TMA) fence_async_proxy();
                full.arrive_as_warp(), empty.arrive_as_warp();
            }
        });
    }

    static void produce(const Args &args, const TensorMaps &maps, uint32 producer) {
        if (producer < 4) split_b(args);
        else if (producer < 4 + C.loader_warps) load(args, maps);
    }

    const uint32 warp, t = lane() % 4;
    const uint32 own = kept(PanelsOfA::offset(16 * warp + lane() / 4, PIECE * piece_of_k(t, 0) + swap(t)));
    PipelineState<C.a_stages> a_state;
    PipelineState<C.piece_stages> state;

    // The two warpgroups take turns on the tensor cores, and split and promote in between.
    static constexpr bool TAKES_TURNS = IS_ASYNC && C.trial & 1;
    void wait_turn() const {
        if constexpr (TAKES_TURNS) asm volatile("bar.sync %0, 256;" ::"r"(2 + warp / 4));
    }
    void end_turn() const {
        if constexpr (TAKES_TURNS) asm volatile("bar.arrive %0, 256;" ::"r"(3 - warp / 4));
    }

    SplitMainloop(uint32 warp) : warp(warp) {
        if (warp >= 4) end_turn();
    }

    // A lane's part of a k-tile: for each step, a piece of its upper row and one of its lower.
    struct KTile {
        float x[2][2][4];
        PiecesOfB *b;
        Barrier *empty_a, *empty_b;
    };

    void load(KTile &tile) {
        tile.empty_b = &storage().of_pieces.wait_full(state), tile.b = &storage().pieces[state.stage];
        tile.empty_a = &storage().of_a.empty[a_state.stage];
#pragma unroll
        for (int i = 0; i < 4; ++i)
            PanelsOfA::load(tile.x[i / 2][i % 2], storage().a[a_state.stage], own, i % 2 * 8, i / 2 * 4 * PIECE);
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
            b[i] = wgmma_descriptor<64>(in_shared(tile.b)), empty[i] = tile.empty_b;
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
            tile.empty_a->arrive_as_warp();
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
                  const int (&exponents)[2], bool has_next) {
        const uint64 b = wgmma_descriptor<64>(in_shared(tile.b));
        Barrier &empty = *tile.empty_b;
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
            else tile.empty_a->arrive_as_warp();
            asm volatile("wgmma.wait_group.sync.aligned 1;");
            pin(partial);
#pragma unroll
            for (int i = 0; i < ACCUMULATORS / 2; ++i) promote(accumulator[half * ACCUMULATORS / 2 + i], partial[i]);
            pin(accumulator);
        });
        if (has_next) load(tile);
        else tile = {};
        wgmma_wait(corrections);
        empty.arrive_as_warp();
    }

    void by_mma(float (&accumulator)[ACCUMULATORS], KTile &tile, const int (&exponents)[2]) {
        PiecesOfA a;
        load(tile), split_a(a, tile, 0, exponents), split_a(a, tile, 1, exponents);
#pragma unroll
        for (int left = 0; left < COLUMNS; left += 8) {
            uint32 b[PIECES][4];
#pragma unroll
            for (int i = 0; i < PIECES; ++i)
                ldmatrix<false>(b[i], in_shared((*tile.b)[i].piece(lane() % 8, lane() / 8)) + 64 * left);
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
        tile.empty_a->arrive_as_warp(), tile.empty_b->arrive_as_warp();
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
        if (IS_ASYNC && first < last) load(tile);
        if constexpr (!IS_ASYNC) {
#pragma unroll 1
            for (uint32 n = first; n < last; ++n) by_mma(accumulator, tile, exponents);
        } else if constexpr (THREE) {
            float corrections[ACCUMULATORS] = {};
            pin(corrections);
#pragma unroll 1
            for (uint32 n = last - first; n; --n) by_three(accumulator, corrections, tile, exponents, n > 1);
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
