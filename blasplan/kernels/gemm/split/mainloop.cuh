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
    static_assert(same<typename A::Type, typename B::Type>);

    using Sum = A::Type;
    static constexpr int WARPS = S::TILE.m / 16, ACCUMULATORS = COLUMNS / 2, K_GROUPS = 1;
    static constexpr bool IS_TRANSPOSED = false;
    static constexpr bool PREFETCHES = IS_ASYNC && C.trial & 4;
    static constexpr int PRODUCER_REGISTERS = (PREFETCHES ? 64 : 72) * IS_ASYNC, CONSUMER_REGISTERS = (PREFETCHES ? 192 : 184) * IS_ASYNC;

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
                const auto fill = [&](auto &loader, auto &stages, auto &pipeline, auto &state) {
                    Barrier &full = pipeline.wait_empty(state);
                    loader.start(stages[state.stage], maps, k, full);
                    if (loader.copies(k)) full.expect_cp_async();
                    full.arrive_as_warp(), state.advance();
                };
                fill(b, storage().b, storage().of_b, b_state);
                fill(a, storage().a, storage().of_a, a_state);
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
        pdl_wait();
        PipelineState<C.b_stages> from;
        PipelineState<C.piece_stages> to;
        S::each_tile(args, [&](const Args &args, const Work &work) {
            const float scale = exp2_of(exponent_at<BExponents, 1>(args, work, column));
#pragma unroll 1
            for (uint32 n = work.first; n < work.last; ++n, from.advance(), to.advance()) {
                Barrier &empty = storage().of_b.wait_full(from);
                if (C.trial & 2 && n > 4) {
                    storage().of_pieces.wait_empty(to).arrive_as_warp(), empty.arrive_as_warp();
                    continue;
                }
                float x[STEPS][4][4];
#pragma unroll
                for (int i = 0; i < 4 * STEPS; ++i)
                    PanelsOfB::load(x[i / 4][i % 4], storage().b[from.stage], column,
                                    piece_of_k(i % 4, first + i / 4));
                Barrier &full = storage().of_pieces.wait_empty(to);
#pragma unroll
                for (int i = 0; i < STEPS; ++i)
                    split_b(storage().pieces[to.stage], x[i], column, first + i, scale);
                if constexpr (IS_ASYNC || C.b.method == TMA) fence_async_proxy();
                full.arrive_as_warp(), empty.arrive_as_warp();
            }
        });
    }

    static void produce(const Args &args, const TensorMaps &maps, uint32 producer) {
        if (producer < 4) split_b(args);
        else if (producer < 4 + C.loader_warps) load(args, maps);
    }

    const uint32 warp;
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

    // Gives the barrier at which to arrive once the values have been used.
    Barrier &load_a(float (&x)[4][4]) {
        Barrier &empty = storage().of_a.wait_full(a_state);
        const uint32 t = lane() % 4, top = 16 * warp + lane() / 4;
#pragma unroll
        for (int i = 0; i < 4; ++i)
            PanelsOfA::load(x[i], storage().a[a_state.stage], top + i % 2 * 8, piece_of_k(t, i / 2), swap(t));
        return a_state.advance(), empty;
    }

    static void split_a(PiecesOfA &pieces, const float (&x)[4][4], const int (&exponents)[2]) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int step = i / 2, row = i % 2;
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                uint32 pairs[PIECES];
                split<Piece>(pairs, x[i][2 * half], x[i][2 * half + 1], exp2_of(exponents[row]));
#pragma unroll
                for (int j = 0; j < PIECES; ++j) pieces[j][step][2 * half + row] = pairs[j];
            }
        }
    }

    // Those that are not below the last digit of the largest, in rising order.
    static void each_product(auto multiply) {
        unrolled<2 * PIECES * PIECES>([&](auto n) {
            constexpr int sum = PIECES - 1 - n / 2 / PIECES, of_a = n / 2 % PIECES;
            if constexpr (of_a <= sum) multiply(n, of_a, sum - of_a, n % 2);
        });
    }

    static void promote(float &total, float partial) {
        constexpr float scale = BExponents::present ? 1 : 1 / power_of_two(2 * BFLOAT16_EXPONENT);
        total = fmaf(partial, scale, total);
    }

    void by_wgmma(float (&accumulator)[ACCUMULATORS], const PiecesOfA &a, PiecesOfB &b,
                  Barrier &empty_a, Barrier &empty_b, auto meanwhile) const {
        const uint64 descriptor = wgmma_descriptor<64>(in_shared(b));
        float partial[ACCUMULATORS];
        wait_turn();
        wgmma_commit([&] {
            each_product([&](auto n, int of_a, int of_b, int step) {
                Core::template wgmma<COLUMNS, n != 0>(partial, a[of_a][step],
                                                      descriptor + of_b * sizeof(*b) / 16 + 2 * step);
            });
        });
        end_turn();
        empty_a.arrive_as_warp();
        meanwhile();
        wgmma_wait(partial);
        empty_b.arrive_as_warp();
#pragma unroll
        for (int i = 0; i < ACCUMULATORS; ++i) promote(accumulator[i], partial[i]);
    }

    void by_mma(float (&accumulator)[ACCUMULATORS], const PiecesOfA &a, PiecesOfB &b,
                Barrier &empty_a, Barrier &empty_b) const {
        constexpr int BLOCKS = 2; // of 8 columns, whose instructions do not wait for each other
#pragma unroll
        for (int left = 0; left < COLUMNS; left += 8 * BLOCKS) {
            uint32 found[PIECES][BLOCKS][4];
#pragma unroll
            for (int i = 0; i < PIECES * BLOCKS; ++i) {
                const char *row = b[i / BLOCKS].piece(left + i % BLOCKS * 8 + lane() % 8, lane() / 8);
                ldmatrix<false>(found[i / BLOCKS][i % BLOCKS], in_shared(row));
            }
            float partial[4 * BLOCKS] = {};
            each_product([&](auto, int of_a, int of_b, int step) {
#pragma unroll
                for (int j = 0; j < BLOCKS; ++j)
                    Core::mma(&partial[4 * j], a[of_a][step], found[of_b][j][2 * step],
                              found[of_b][j][2 * step + 1]);
            });
#pragma unroll
            for (int i = 0; i < 4 * BLOCKS; ++i) promote(accumulator[left / 2 + i], partial[i]);
        }
        if constexpr (C.a.method == TMA) fence_async_proxy();
        empty_a.arrive_as_warp(), empty_b.arrive_as_warp();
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
        float x[4][4];
        Barrier *empty_a = PREFETCHES && first < last ? &load_a(x) : nullptr;
#pragma unroll 1
        for (uint32 n = first; n < last; ++n, state.advance()) {
            if constexpr (!PREFETCHES) empty_a = &load_a(x);
            PiecesOfA a;
            split_a(a, x, exponents);
            Barrier &empty_b = storage().of_pieces.wait_full(state);
            PiecesOfB &b = storage().pieces[state.stage];
            if constexpr (IS_ASYNC)
                by_wgmma(accumulator, a, b, *empty_a, empty_b, [&] {
                    if (PREFETCHES && n + 1 < last) empty_a = &load_a(x);
                });
            else by_mma(accumulator, a, b, *empty_a, empty_b);
        }
        if constexpr (BExponents::present) unscale(accumulator, exponents, args, work);
        const uint32 start = work.start + first * S::TILE.k;
        mend(accumulator, PanelsOfA(args, work), PanelsOfB(args, work), warp, start,
             start + min((last - first) * S::TILE.k, work.end - start));
    }
};

} // namespace blasplan
