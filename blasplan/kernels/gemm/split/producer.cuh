// The split-precision mainloop's producer warpgroup. It loads both operands as they are, and some
// k-tiles later it splits `b` into the pieces that the tensor cores read from shared memory.

#pragma once

#include "gemm/panel_loader.cuh"
#include "gemm/split/layout.cuh"
#include "gemm/split/pieces.cuh"

namespace blasplan {

template <class L> struct SplitProducer {
    using S = L::Scheduler;
    using PanelsOfB = L::PanelsOfB;
    using LoaderOfA = Loader<typename L::PanelsOfA, 4>;
    using LoaderOfB = Loader<PanelsOfB, 4>;
    static constexpr int LAG = L::C.loaded_stages, TILE_N = S::TILE.n, PIECE = PanelsOfB::PIECE;
    static_assert(LAG <= 4, "the exponents of so many k-tiles fit one register");

    // A thread takes one column, and both steps of it unless the tile is narrow.
    const uint32 column = threadIdx.x % TILE_N, first_step = threadIdx.x % 128 / TILE_N;
    const uint32 source = kept(PanelsOfB::offset(column, first_step * 4 * PIECE));
    const uint32 target = kept(64 * column + 16 * (2 * first_step ^ column / 2 % 4));
    PipelineState<LAG> from;
    PipelineState<L::C.split_stages> to;

    // What the four lanes that share the column would each read of one step.
    void split_step(int step, float scale) const {
        auto &storage = L::storage();
        float x[4][4];
#pragma unroll
        for (int t = 0; t < 4; ++t)
            PanelsOfB::load(x[t], *storage.b, source + from.stage * sizeof(*storage.b), 0,
                            L::k_of(t, step) / PIECE * PIECE);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            uint32 pairs[4][L::PIECES];
#pragma unroll
            for (int t = 0; t < 4; ++t) {
                const float *two = &x[t][2 * half ^ L::k_of(t, step) % PIECE];
                split<typename L::Piece>(pairs[t], two[0], two[1], scale);
            }
            const uint32 at = target + to.stage * sizeof(*storage.pieces) ^ 16 * (2 * step + half);
#pragma unroll
            for (int i = 0; i < L::PIECES; ++i) {
                const auto put = [&](int row, auto of) {
                    *reinterpret_cast<uint4 *>(storage.pieces[0][i].rows[row] + at) = {
                        of(pairs[0][i]), of(pairs[1][i]), of(pairs[2][i]), of(pairs[3][i])};
                };
                put(0, [](uint32 pair) { return pair ^ uint32(L::IS_COMPLEX) << 31; });
                if constexpr (L::IS_COMPLEX)
                    put(TILE_N, [](uint32 pair) { return __byte_perm(pair, 0, 0x1032); });
            }
        }
    }

    // Afterwards the k-tile's stage of `b` is free, and so is the oldest stage of `a`.
    void split_b(int exponent, bool skips) {
        L::storage().loaded[from.stage].wait(from.phase);
        Barrier &full = L::storage().pipeline.wait_empty(to);
        if (!skips)
#pragma unroll
        for (int step = 0; step < TILE_N / 64; ++step)
            split_step(step, exp2_of(L::BExponents::present ? exponent : BFLOAT16_EXPONENT));
        if constexpr (L::C.instruction == WGMMA || L::C.b.method == TMA) fence_async_proxy();
        full.arrive_as_warp();
        asm volatile("bar.sync 2, 128;" ::: "memory");
        from.advance(), to.advance();
    }

    void run(const S::Args &args, const TensorMaps &maps) {
        auto &storage = L::storage();
        LoaderOfA::prefetch(maps), LoaderOfB::prefetch(maps);
        pdl_wait();
        PipelineState<L::A_STAGES> of_a;
        PipelineState<LAG> of_b;
        uint32 pending = 0, exponents = 0; // a byte for each pending k-tile, the oldest highest
        const auto oldest = [&] { return int8(exponents >> 8 * (pending - 1)); };
        S::each_tile(args, [&](const S::Args &args, const S::Work &work) {
            const LoaderOfA a({args, work});
            const LoaderOfB b({args, work});
            const uint8 exponent = exponent_at<typename L::BExponents, 1>(args, work, column);
#pragma unroll 1
            for (uint32 n = work.first; n < work.last; ++n, of_a.advance(), of_b.advance()) {
                if (pending == LAG) split_b(oldest(), L::C.trial & 2 && n > 8);
                else ++pending;
                const uint32 k = work.start + n * S::TILE.k;
                Barrier &loaded = storage.loaded[of_b.stage];
                b.start(storage.b[of_b.stage], maps, k, loaded);
                a.start(storage.a[of_a.stage], maps, k, loaded);
                if (a.copies(k) || b.copies(k)) loaded.expect_cp_async();
                loaded.arrive_as_warp(), exponents = exponents << 8 | exponent;
            }
        });
#pragma unroll 1
        for (; pending; --pending) split_b(oldest(), false);
    }
};

} // namespace blasplan
