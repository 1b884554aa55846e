// The three ways to multiply. The weights are the operand in registers, so a warp accumulates the
// transpose of its part of the tile.

#pragma once

#include "gemm/mixed_input/decoder.cuh"

namespace blasplan {

// `add` takes one block of K of the weights, and the panels of activations from `first` on, of
// which so many rows count. It may return early, but then the block before is done with. After
// `wait` all of them are.
template <class L, Instruction = L::C.instruction> struct Multiplier;

template <class L> struct Multiplier<L, MMA> {
    float (&accumulator)[L::TILE_M / 2];

    void add(Decoder<L> &weights, int block, L::Panel *a, int first, uint32) {
        using Core = TensorCore<typename L::Input>;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int step = 4 * block + 2 * half;
            Fragment early, late;
            weights.fetch(step, 2), weights.decode(early, step), weights.decode(late, step + 1);
            const uint32 own = in_shared(a->piece(lane() % 8, 4 * half + lane() / 8));
#pragma unroll
            for (int j = 0; j < L::TILE_M / 8; ++j) {
                Fragment b;
                ldmatrix<false>(b, own + uint32(first * sizeof(*a) + j * 8 * 128));
                Core::mma(&accumulator[4 * j], early, b[0], b[1]);
                Core::mma(&accumulator[4 * j], late, b[2], b[3]);
            }
        }
    }
    void wait() {}
    void finish() {}
};

template <class L> struct Multiplier<L, WGMMA> {
    float (&accumulator)[L::TILE_M / 2];

    void add(Decoder<L> &weights, int block, L::Panel *a, int first, uint32 rows) {
        // Shared memory is slow to answer while wgmma reads it, so tall tiles fetch a block ahead.
        if (!L::HAS_A_PIPELINE || block == 0) weights.fetch(4 * block, 4);
        Fragment fragments[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) weights.decode(fragments[i], 4 * block + i);
        if (L::HAS_A_PIPELINE) weights.fetch(4 * block + 4, 4);
        const uint64 panel = wgmma_descriptor(in_shared(a)) + first * sizeof(*a) / 16;
        issue<L::TILE_M>(fragments, panel, rows);
    }
    // With a whole loop for each height, the assembler would keep registers for the fragments of
    // all of them.
    template <int HEIGHT> void issue(const Fragment (&fragments)[4], uint64 panel, uint32 rows) {
        if constexpr (constexpr int LOWER = HEIGHT - L::C.row_step; LOWER >= L::C.least_rows)
            if (rows <= LOWER) return issue<LOWER>(fragments, panel, rows);
        auto &sums = reinterpret_cast<float(&)[HEIGHT / 2]>(accumulator);
        wgmma_group([&] {
#pragma unroll
            for (int i = 0; i < 4; ++i)
                TensorCore<typename L::Input>::template wgmma<HEIGHT>(sums, fragments[i],
                                                                      panel + 2 * i);
        });
    }
    void wait() { wgmma_wait(accumulator); }
    void finish() { wait(); }
};

// For float32 activations, which must not be rounded. Each lane sums its own part of K.
template <class L> struct Multiplier<L, FMA> {
    static constexpr int ROWS = L::C.used_rows;
    float (&accumulator)[L::TILE_M / 2];
    float own[2][ROWS] = {};

    void add(Decoder<L> &weights, int block, L::Panel *a, int first, uint32) {
#pragma unroll
        for (int eighth = 0; eighth < K_BLOCK / 8; ++eighth) {
            const int step = 4 * block + eighth / 2, pair = eighth % 2;
            if (pair == 0) weights.fetch(step, 1);
            const float2 w[] = {weights.rows[0].singles(step, pair),
                                weights.rows[1].singles(step, pair)};
#pragma unroll
            for (int m = 0; m < ROWS; ++m) {
                const char *piece = a[first + eighth / 4].piece(m, eighth % 4 * 2 + in_quad() / 2);
                const float2 x = reinterpret_cast<const float2 *>(piece)[in_quad() % 2];
#pragma unroll
                for (int i = 0; i < 2; ++i)
                    own[i][m] = fmaf(w[i].y, x.y, fmaf(w[i].x, x.x, own[i][m]));
            }
        }
    }
    void wait() {}
    void finish() {
#pragma unroll
        for (int i = 0; i < 2 * ROWS; ++i) {
            const int row = i % 2, m = i / 2;
            float sum = own[row][m] + __shfl_xor_sync(~0u, own[row][m], 1);
            sum += __shfl_xor_sync(~0u, sum, 2);
            if (m % 8 < 2 || m % 8 / 2 == in_quad()) accumulator[m / 8 * 4 + 2 * row + m % 2] = sum;
        }
    }
};

} // namespace blasplan
