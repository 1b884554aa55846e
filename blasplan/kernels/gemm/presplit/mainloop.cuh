// The mainloop for operands that pass.cuh has split. The dense mainloop's producers load them, so
// a k-tile of high pieces and one of low pieces come in turn. Three products of those, the largest
// last, make a partial sum, which is promoted under the scales of its row and its column.

#pragma once

#include "gemm/dense/mainloop.cuh"

namespace blasplan {

// The two arrays of a complex `b` are loaded as the halves of a gate are.
template <class S> struct Twinned : S {
    static constexpr TileShape TILE{S::TILE.m, 2 * S::TILE.n, S::TILE.k, true};
};

template <class S, DenseConfig C, class A, class B, class AIndex, class BIndex, class T,
          class AScales, class BScales>
struct PresplitMainloop
    : DenseMainloop<Either<is_complex<T>, Twinned<S>, S>, C, A, B, AIndex, BIndex> {
    using Dense = PresplitMainloop::DenseMainloop;
    using Scheduler = S;
    using Sum = T;
    using Core = Dense::Core;
    using Stage = Dense::Stage;
    using Dense::ACCUMULATORS, Dense::Dense, Dense::state, Dense::storage, Dense::warp;
    static constexpr int COLUMNS = 2 * ACCUMULATORS;
    static constexpr bool IS_ASYNC = C.instruction == WGMMA;
    static constexpr int PRODUCER_REGISTERS = 88 * IS_ASYNC, CONSUMER_REGISTERS = 208 * IS_ASYNC;

    // Those of a lane's two rows and of its columns. They go on past the end of the result.
    struct Scales {
        float rows[2];
        float2 columns[S::TILE.n / 8];

        Scales(float2 of_a, const float *of_b) : rows{of_a.x, of_a.y} {
#pragma unroll
            for (int j = 0; j < S::TILE.n / 8; ++j)
                columns[j] = *reinterpret_cast<const float2 *>(of_b + 8 * j);
        }

        // The row's comes first, unless it could overflow where the column's would bring that back.
        template <int COUNT>
        void promote(float *total, const float (&partial)[COUNT], int first) const {
            const auto add = [&](auto in_order) {
#pragma unroll
                for (int i = 0; i < COUNT; ++i) {
                    const float2 two = columns[(first + i) / 4 % (S::TILE.n / 8)];
                    const float2 factors = in_order(rows[i / 2 % 2], i % 2 ? two.y : two.x);
                    total[first + i] = fmaf(partial[i] * factors.x, factors.y, total[first + i]);
                }
            };
            if (fmaxf(rows[0], rows[1]) < 0x1p90f)
                add([](float x, float y) { return float2{x, y}; });
            else add([](float x, float y) { return float2{fminf(x, y), fmaxf(x, y)}; });
        }
    };

    void by_wgmma(float (&partial)[ACCUMULATORS], Stage &high, Stage &low) const {
        wgmma_commit([&] {
            unrolled<12>([&](auto i) { // four steps of each product
                Stage &of_a = i / 4 == 0 ? low : high, &of_b = i / 4 == 1 ? low : high;
                const uint64 a = wgmma_descriptor(in_shared(&of_a.a[warp / 4])) + i % 4 * 2;
                const uint64 b = wgmma_descriptor(in_shared(of_b.b)) + i % 4 * 2;
                Core::template wgmma<COLUMNS, false, false, i != 0>(partial, a, b);
            });
        });
        wgmma_wait(partial);
    }

    void by_mma(float (&total)[ACCUMULATORS], Stage &high, Stage &low, const Scales &scales) const {
        const int odd = lane() / 8 % 2, upper = lane() / 16;
#pragma unroll
        for (int j = 0; j < COLUMNS / 16; j += 4) {
            float partial[32] = {};
#pragma unroll 1
            for (int i = 0; i < 12; ++i) { // four steps of each product
                Stage &of_a = i / 4 == 0 ? low : high, &of_b = i / 4 == 1 ? low : high;
                uint32 a[4], b[4];
                fragment<false>(a, of_a.a[warp / 4], warp % 4 * 2 + odd, i % 4 * 2 + upper);
#pragma unroll
                for (int h = 0; h < 4; ++h) {
                    fragment<false>(b, of_b.b[j / 4], h * 2 + upper, i % 4 * 2 + odd);
                    Core::mma(&partial[8 * h], a, b[0], b[1]);
                    Core::mma(&partial[8 * h + 4], a, b[2], b[3]);
                }
            }
            scales.promote(total, partial, 8 * j);
        }
        // A barrier does not order these loads before TMA's next stores.
        if constexpr (Dense::template USES<TMA>) fence_async_proxy();
    }

    template <class X, int AXIS>
    static const float *scales_of(const S::Args &args, const S::Work &work, uint32 n) {
        return X::data(args) + offset_of<X, 2>(args, work.corner) + work.corner.index[AXIS] +
               n / 2 * X::stride(args, S::Args::K);
    }

    void multiply(float (&total)[ACCUMULATORS], const S::Args &args, const S::Work &work,
                  uint32 first, uint32 last) {
#pragma unroll
        for (float &x : total) x = 0;
        const auto of_rows = [&](uint32 n) {
            const float *upper = scales_of<AScales, 0>(args, work, n) + 16 * warp + lane() / 4;
            return float2{upper[0], upper[8]};
        };
        float2 ahead = of_rows(first); // as their size is tested early
#pragma unroll 1
        for (uint32 n = first; n < last; n += 2) {
            const Scales scales(ahead, scales_of<BScales, 1>(args, work, n) + lane() % 4 * 2);
            ahead = of_rows(min(n + 2, last - 2));
            Barrier *empty[2];
            Stage *stages[2];
#pragma unroll
            for (int i = 0; i < 2; ++i, state.advance()) {
                empty[i] = &storage().pipeline.wait_full(state);
                stages[i] = &storage().stages[state.stage];
            }
            if constexpr (IS_ASYNC) {
                float partial[ACCUMULATORS];
                if constexpr (Dense::COPIES) fence_async_proxy();
                by_wgmma(partial, *stages[0], *stages[1]);
                empty[0]->arrive(), empty[1]->arrive();
                scales.promote(total, partial, 0);
            } else {
                by_mma(total, *stages[0], *stages[1], scales);
                empty[0]->arrive(), empty[1]->arrive();
            }
        }
    }
};

} // namespace blasplan
