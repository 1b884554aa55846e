// Promoting the partial sum of a k-tile: adding it to a float32 total, under the scales of its row
// and its column. The tensor cores keep too few bits of an FP8 sum for a longer one.

#pragma once

#include "common/mma.cuh"
#include "common/warp.cuh"

namespace blasplan {

// Those of a stage. `b` has one for each column, or else for each panel.
template <int ROWS, int COLUMNS, bool BY_COLUMN> struct StageScales {
    alignas(16) float a[ROWS], b[BY_COLUMN ? COLUMNS : COLUMNS / 64];

    // Of the row and of the column of a lane's accumulator `i`.
    float of_row(uint32 warp, int i) const { return a[16 * warp + lane() / 4 + i / 2 % 2 * 8]; }
    float of_column(int i) const {
        if constexpr (!BY_COLUMN) return b[i / 32];
        const float2 two = reinterpret_cast<const float2 *>(b)[i / 4 * 4 + lane() % 4];
        return i % 2 ? two.y : two.x;
    }
};

// Of COUNT accumulators from FIRST on. It is set up while the tensor cores form their sums.
template <class Input, int FIRST, int COUNT, bool SCALES_COLUMNS> struct Promotion {
    float factors[COUNT];

    Promotion(const auto &scales, uint32 warp) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i)
            factors[i] = scales.of_row(warp, i) * (SCALES_COLUMNS ? scales.of_column(FIRST + i) : 1);
    }

    // A k-tile's sum of int8 products is under 2^22, and so needs no slow conversion.
    static float as_float(uint32 sum) {
        if constexpr (same<Input, int8>) return from_word(sum + word_of(WHOLE)) - WHOLE;
        else return from_word(sum);
    }

    void add(float *totals, const uint32 (&partial)[COUNT]) const {
        auto &total = *reinterpret_cast<float(*)[COUNT]>(totals + FIRST);
#pragma unroll
        for (int i = 0; i < COUNT; ++i) total[i] = fmaf(as_float(partial[i]), factors[i], total[i]);
        pin(total); // or the next partial sum would need registers of its own
    }
};

} // namespace blasplan
