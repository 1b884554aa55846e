// A warp's accumulator, in blocks of 8 columns. Lane 4g + t has columns 2t and 2t + 1, of rows g
// and g + 8.
//
// A complex product is a real one of twice the K. A block has only row g: first its real parts,
// which take (re, -im) of `a`, and then its imaginary ones, which take (im, re).

#pragma once

#include "common/mma.cuh"
#include "medium/panels.cuh"

namespace blasplan {

// What mma does, without tensor cores: for one of K, and the lane's own two columns.
inline void mma(float *d, float upper, float lower, float even, float odd) {
#pragma unroll
    for (int i = 0; i < 4; ++i) d[i] = fma(i < 2 ? upper : lower, i % 2 ? odd : even, d[i]);
}

template <MediumConfig C, class Math, class PanelOfA, class PanelOfB> struct MediumAccumulator {
    using Real = Either<C.multiply == DOUBLES, double, float>;
    static constexpr bool IS_COMPLEX = is_complex<Math>;
    static constexpr int PARTS = 1 + IS_COMPLEX, BLOCK_ROWS = 16 / PARTS;
    static constexpr int DOWN = C.held_m / C.warps_m / BLOCK_ROWS,
                         ACROSS = C.held_n / C.warps_n / 8;
    static constexpr int MMA_K = C.multiply == HALVES ? 16 : C.multiply == DOUBLES ? 4 : 1;
    struct Stage {
        PanelOfA::Rows a;
        PanelOfB::Rows b;
    };

    const PanelOfA &a;
    const PanelOfB &b;
    const int g = lane() / 4, t = lane() % 4;
    const int top = TileThreads<C>::own() / 32 / C.warps_n * DOWN * BLOCK_ROWS,
              left = TileThreads<C>::own() / 32 % C.warps_n * ACROSS * 8;
    Real blocks[DOWN][ACROSS][4] = {};

    // Whether any warp has rows so far below its first.
    static constexpr bool has_rows(int below) { return below < C.m; }

    void add_halves(const Stage &stage, int k) {
        uint32 rows[DOWN][4] = {};
#pragma unroll
        for (int i = 0; i < 4 * DOWN; ++i) {
            const int below = i / 4 * 16 + i % 2 * 8, along = k + i % 4 / 2 * 8;
            if (has_rows(below) && along < C.k)
                rows[i / 4][i % 4] = a.pair(stage.a, top + g, 2 * t, below, along);
        }
#pragma unroll
        for (int j = 0; j < ACROSS; ++j) {
            const uint32 low = b.pair(stage.b, left + g, 2 * t, 8 * j, k),
                         high = k + 8 < C.k ? b.pair(stage.b, left + g, 2 * t, 8 * j, k + 8) : 0;
#pragma unroll
            for (int i = 0; i < DOWN; ++i)
                TensorCore<typename PanelOfA::Input>::mma(blocks[i][j], rows[i], low, high);
        }
    }

    void add_wide(const Stage &stage, int k) {
        const int own_k = t % MMA_K / PARTS;
        const bool is_second = (k + t % MMA_K) % PARTS;
        Real upper[DOWN], lower[DOWN] = {};
#pragma unroll
        for (int i = 0; i < DOWN; ++i) {
            const auto row = [&](int below, bool which) {
                return a.template part<Real>(stage.a, top + g, own_k, BLOCK_ROWS * i + below,
                                             k / PARTS, which);
            };
            upper[i] = negated_if(is_second, row(0, is_second));
            if (IS_COMPLEX) lower[i] = row(0, !is_second);
            else if (has_rows(16 * i + 8)) lower[i] = row(8, false);
        }
#pragma unroll
        for (int j = 0; j < ACROSS; ++j) {
            const auto column = [&](int own, int next) {
                return b.template part<Real>(stage.b, left + own, own_k, 8 * j + next, k / PARTS,
                                             is_second);
            };
#pragma unroll
            for (int i = 0; i < DOWN; ++i) {
                if constexpr (same<Real, double>)
                    mma(blocks[i][j], upper[i], lower[i], column(g, 0));
                else mma(blocks[i][j], upper[i], lower[i], column(2 * t, 0), column(2 * t, 1));
            }
        }
    }

    // A tile's K goes in eights, so the last of it may lie past `rest`, what is left of K.
    void add(const Stage &stage, uint32 rest) {
#pragma unroll
        for (int k = 0; k < PARTS * C.k; k += MMA_K) {
            if (C.stages == 1 && k > PARTS * (C.k - 8) && k % 4 == 0 && k >= PARTS * rest) break;
            if constexpr (C.multiply == HALVES) add_halves(stage, k);
            else add_wide(stage, k);
        }
    }

    void each(auto visit) {
#pragma unroll
        for (int i = 0; i < 4 * DOWN * ACROSS; ++i)
            visit(blocks[i / 4 / ACROSS][i / 4 % ACROSS][i % 4], i);
    }
};

} // namespace blasplan
