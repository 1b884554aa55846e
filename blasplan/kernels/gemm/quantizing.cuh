// Storing a result as FP8, with a float32 scale for each 128 columns of a row. Four lanes hold
// such a block. The numbers are those that quantize.cuh would give.

#pragma once

#include "gemm/store.cuh"
#include "quantize/quantize.cuh"

namespace blasplan {

template <class Epilogue, class Scales, ScaleRule RULE> struct Quantizing : Epilogue {};

// The result's rows are aligned, and are whole pieces of 16 bytes.
template <class Epilogue, class Scales, ScaleRule RULE, class W>
struct Writer<Quantizing<Epilogue, Scales, RULE>, W> {
    using Ranks = Ranking<float, false>;

    template <class A, bool IS_UNROLLED>
    static void write(char *buffer, const auto &args, const W::Slice &slice, auto evaluate) {
        static_assert(same<A, typename Epilogue::Result>);
        static_assert(!W::IS_TRANSPOSED && W::V == 8 && W::COLUMNS % 128 == 0);
        auto &rows = *reinterpret_cast<typename A::Type(*)[8][128 + 16]>(buffer);
        repeat<W::COLUMNS / 128, IS_UNROLLED>([&](int block) {
            const auto own = slice.from(0, 128 * block);
            if (own.columns <= 0) return;
            float y[2][2][8];
            uint32 rank = 0;
#pragma unroll
            for (int chunk = 0; chunk < 2; ++chunk) {
                evaluate(y[chunk], 2 * block + chunk);
                for (auto &eight : y[chunk]) {
#pragma unroll
                    for (int j = 0; j < 8; ++j)
                        eight[j] = 64 * chunk + 8 * j < own.columns ? eight[j] : 0;
                    rank = max(rank, Ranks::highest(eight));
                }
            }
            const float peak = Ranks::value(max_among<4>(rank));
            const float scale = scale_for<RULE, float, false>(peak, 1);
            const float boost = scale < 0x1p-127f ? RULE.boost : 1, inverse = 1 / (scale * boost);
            const auto value = [&](float x) {
                return convert<typename A::Type>(peak == 0 ? 0 : x * boost * inverse);
            };
#pragma unroll
            for (int j = 0; j < 16; ++j)
                store_whole(&rows[lane() / 4][W::column_of(0, j, 0)], value(y[j / 8][0][j % 8]),
                            value(y[j / 8][1][j % 8]));
            __syncwarp();
#pragma unroll
            for (int round = 0; round < 2; ++round) {
                const int row = 4 * round + lane() / 8, column = lane() % 8 * 16;
                store_if(own.has(row, column),
                         W::template first_of<A>(args, own) + row * A::stride(args, 0) + column,
                         *reinterpret_cast<const uint4 *>(&rows[row][column]));
            }
            __syncwarp();
            auto first = own.from(lane() / 4, 0);
            first.corner.index[1] /= 128;
            store_if(lane() % 4 == 0 && first.rows > 0, W::template first_of<Scales>(args, first),
                     scale);
        });
    }
};

} // namespace blasplan
