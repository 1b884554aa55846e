// Special values. Pieces cannot hold an infinity, and the scaled product of huge numbers overflows.
// Either leaves a sum that is not finite. The warp then forms that sum again in float64, straight
// from the operands. The other sums keep their bits.

#pragma once

#include "common/mma.cuh"
#include "gemm/panels.cuh"

namespace blasplan {

// A row of `a` or a column of `b`, in global memory. What is not there is zero.
template <class Operand> struct Line {
    using A = Operand::A;
    const A::Type *first;
    int64 step;
    bool exists;

    Line() = default;
    Line(const Operand &operand, uint32 mn) : step(operand.stride(Operand::Args::K)) {
        const int row = Operand::Indices::present ? operand.gathered(mn / 64, mn % 64) : mn % 64;
        first = operand.source(mn / 64, 0).first + row * operand.stride(Operand::AXIS);
        exists = row >= 0 && int(mn % 64) < operand.extent(mn / 64);
    }

    // The parts of the complex number at `k`, or the real numbers at `k` and 4 further.
    double2 two(uint32 k, uint32 end) const {
        const auto at = [&](uint32 k) {
            return flip<A>(exists && k < end ? first[k * step] : 0.f);
        };
        if constexpr (is_complex<typename A::Type>) return {at(k).re, at(k).im};
        else return {at(k), at(k + 4)};
    }
};

template <class PanelsOfA, class PanelsOfB, int COUNT>
void mend(float (&accumulator)[COUNT], const PanelsOfA &a, const PanelsOfB &b, uint32 warp,
          uint32 start, uint32 end) {
    constexpr int PARTS = PanelsOfA::A::bits / 32, SUMS = COUNT / PARTS;
    constexpr int BLOCKS = 4 / PARTS; // of 8 columns, at a time
    float zero = 0;
#pragma unroll
    for (float x : accumulator) zero = fmaf(x, 0, zero);
    if (__all_sync(~0u, zero == 0)) return;

    // In local memory, so that the loop need not be unrolled. An array of the accumulators' own
    // size would take one of them there with it.
    volatile float sums[COUNT + 1];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sums[i] = accumulator[i];
    // Or what follows from the lane would be worked out early, and take the mainloop's registers.
    const int own_lane = kept(lane()) % 32, g = own_lane / 4, t = own_lane % 4, top = 16 * warp + g;
    const Line<PanelsOfA> upper(a, top), lower(a, top + 8);
#pragma unroll 1
    for (int left = 0; left < 2 * SUMS; left += 8 * BLOCKS) {
        volatile float *own = &sums[left / 2];
        uint32 lost = 0;
#pragma unroll
        for (int i = 0; i < 4 * BLOCKS; ++i) {
            const bool exists = top + i / 2 % 2 * 8 < a.extent(0) &&
                                left % 64 + i / 4 * 8 + 2 * t + i % 2 < b.extent(left / 64);
            lost |= (exists && own[i] * 0 + own[i + COUNT - SUMS] * 0 != 0) << i;
        }
        if (!__any_sync(~0u, lost)) continue;

        Line<PanelsOfB> columns[BLOCKS];
#pragma unroll
        for (int j = 0; j < BLOCKS; ++j) columns[j] = Line<PanelsOfB>(b, left + 8 * j + g);
        double exact[PARTS][4 * BLOCKS] = {};
#pragma unroll 2
        for (uint32 k = start; k < end; k += 8 / PARTS) {
            const double2 x = upper.two(k + t, end), y = lower.two(k + t, end);
#pragma unroll
            for (int j = 0; j < BLOCKS; ++j) {
                const double2 z = columns[j].two(k + t, end);
                if constexpr (PARTS == 2) mma(&exact[0][4 * j], &exact[1][4 * j], x, y, z);
                else mma(&exact[0][4 * j], x, y, z);
            }
        }
#pragma unroll
        for (int i = 0; i < PARTS * 4 * BLOCKS; ++i)
            if (lost >> i / PARTS & 1)
                own[i / PARTS + i % PARTS * SUMS] = exact[i % PARTS][i / PARTS];
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) accumulator[i] = sums[i];
}

} // namespace blasplan
