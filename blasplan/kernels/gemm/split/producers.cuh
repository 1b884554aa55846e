// The split-precision mainloop's producers. Some warps load both operands as they are, and a
// warpgroup splits `b` into the pieces that the tensor cores read from shared memory.

#pragma once

#include "gemm/panel_loader.cuh"
#include "gemm/split/layout.cuh"
#include "gemm/split/pieces.cuh"

namespace blasplan {

// Once a k-tile has been split, its stage of `b` is free, and so is the oldest stage of `a`.
template <class L> void load_operands(const auto &args, const TensorMaps &maps) {
    using S = L::Scheduler;
    using LoaderOfA = Loader<typename L::PanelsOfA, L::C.loader_warps>;
    using LoaderOfB = Loader<typename L::PanelsOfB, L::C.loader_warps>;
    static_assert(L::C.loaded_stages <= L::C.split_stages, "or it might miss a phase");
    auto &storage = L::storage();
    LoaderOfA::prefetch(maps), LoaderOfB::prefetch(maps);
    pdl_wait();
    PipelineState<L::A_STAGES> of_a;
    PipelineState<L::C.loaded_stages> of_b;
    PipelineState<L::C.split_stages> oldest;
    uint32 unused = L::C.loaded_stages;
    S::each_tile(args, [&](const S::Args &args, const S::Work &work) {
        const LoaderOfA a({args, work});
        const LoaderOfB b({args, work});
#pragma unroll 1
        for (uint32 n = work.first; n < work.last; ++n, of_a.advance(), of_b.advance()) {
            if (unused) --unused;
            else storage.pipeline.wait_full(oldest), oldest.advance();
            const uint32 k = work.start + n * S::TILE.k;
            Barrier &loaded = storage.loaded[of_b.stage];
            b.start(storage.b[of_b.stage], maps, k, loaded);
            a.start(storage.a[of_a.stage], maps, k, loaded);
            if (a.copies(k) || b.copies(k)) loaded.expect_cp_async();
            loaded.arrive_as_warp();
        }
    });
    LoaderOfA::close(), LoaderOfB::close();
}

template <class L> struct Splitter {
    using S = L::Scheduler;
    using PanelsOfB = L::PanelsOfB;
    static constexpr int TILE_N = S::TILE.n, PIECE = PanelsOfB::PIECE;

    // A thread takes one column, and both steps of it unless the tile is narrow.
    const uint32 column = threadIdx.x % TILE_N, first_step = threadIdx.x % 128 / TILE_N;
    const uint32 source = kept(PanelsOfB::offset(column, first_step * 4 * PIECE));
    const uint32 target = kept(64 * column + 16 * (2 * first_step ^ column / 2 % 4));
    PipelineState<L::C.loaded_stages> from;
    PipelineState<L::C.split_stages> to;

    // What the four lanes that share the column would each read of one step.
    void load(float (&x)[4][4], int step) const {
        auto &storage = L::storage();
#pragma unroll
        for (int t = 0; t < 4; ++t)
            PanelsOfB::load(x[t], *storage.b, source + from.stage * sizeof(*storage.b), 0,
                            L::k_of(t, step) / PIECE * PIECE);
    }

    void split_step(const float (&x)[4][4], int step) const {
        auto &storage = L::storage();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            uint32 pairs[4][L::PIECES];
#pragma unroll
            for (int t = 0; t < 4; ++t) {
                const float *two = &x[t][2 * half ^ L::k_of(t, step) % PIECE];
                split(pairs[t], two[0], two[1]);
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

    void run(const S::Args &args) {
        pdl_wait();
        S::each_tile(args, [&](const S::Args &, const S::Work &work) {
#pragma unroll 1
            for (uint32 n = work.first; n < work.last; ++n, from.advance(), to.advance()) {
                L::storage().loaded[from.stage].wait(from.phase);
                float x[4][4];
                load(x, 0);
                Barrier &full = L::storage().pipeline.wait_empty(to);
                split_step(x, 0);
                if constexpr (TILE_N > 64) load(x, 1), split_step(x, 1);
                if constexpr (L::C.instruction == WGMMA || L::C.b.method == TMA)
                    fence_async_proxy();
                L::storage().pipeline.arrive(full);
            }
        });
    }
};

} // namespace blasplan
