// Gram products. If both operands are the same memory, only the tiles on and above the diagonal are
// computed, and each is stored twice. So the sums are exactly symmetric or Hermitian.

#pragma once

#include "common/warp.cuh"
#include "gemm/scheduler.cuh"

namespace blasplan {

// The operands' strides mirror each other. With two addresses it is the scheduler `Base`.
template <class Base, class A, class B> struct TriangularScheduler : Base {
    using Args = Base::Args;
    using Index = Base::Index;
    // It counts in squares, of one tile or of two.
    static constexpr uint32 SIDE = Base::ROWS > Base::COLUMNS ? Base::ROWS : Base::COLUMNS;
    static constexpr uint32 DOWN = SIDE / Base::ROWS, ACROSS = SIDE / Base::COLUMNS;
    static constexpr uint32 BAND = Base::CONFIG.raster_m / DOWN;

    // The row and the column of a square. They go a band at a time, and down before they go across.
    static uint2 square(Index number, uint32 side) {
        for (uint32 top = 0;; top += BAND) {
            const uint32 height = min(side - top, BAND), triangle = height * (height + 1) / 2;
            if (number < triangle) {
                uint32 column = 0;
                while (number > column) number -= ++column;
                return {top + uint32(number), top + column};
            }
            const Index rectangle = Index(side - top - height) * height;
            if ((number -= triangle) < rectangle)
                return {top + uint32(number % height), top + height + uint32(number / height)};
            number -= rectangle;
        }
    }

    static void each_tile(const Args &args, auto visit) {
        Base scheduler(args);
        const bool is_mirrored = args.data[A::slot] == args.data[B::slot];
        const uint32 down = args.axes[0].extent, across = args.axes[1].extent;
        const uint32 side = min(down, across);
        const Index each = Index(side) * (side + 1) / 2 * DOWN * ACROSS;
        const Index matrices = args.quotient(args.quotient(args.count, 0), 1);
        const Index count = is_mirrored ? each * matrices : args.count;
        for (Index number = blockIdx.x; number < count; number += gridDim.x) {
            Index tile = number;
            if (is_mirrored) {
                const uint2 at = square(number % each / (DOWN * ACROSS), side);
                const uint32 row = DOWN * at.x + number % DOWN,
                             column = ACROSS * at.y + number % ACROSS;
                if (row >= down || column >= across) continue;
                tile = (number / each * across + column) * down + row;
            }
            auto work = scheduler.work_at(tile, !is_mirrored);
            work.is_mirrored = is_mirrored;
            visit(args, work);
        }
    }
};

// The epilogue runs for each, so that a bias or `c` need not be symmetric.
template <class Store, class Real, int COUNT>
void store_both_triangles(Real (&accumulator)[COUNT], const auto &args, auto work, uint32 warp,
                          char *buffer, auto &amax) {
    constexpr int IMAGINARY = Store::Scheduler::CONFIG.symmetry == HERMITIAN ? COUNT / 2 : 0;
    static_assert(Store::Mirror::WARP_BYTES <= Store::WARP_BYTES);
    auto &index = work.corner.index;
    const int diagonal = int(index[0] - index[1]) + 16 * warp + lane() / 4 - lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < IMAGINARY; ++i) // what is not finite stays so
        if (work.is_mirrored && i / 4 * 8 + i % 2 - i / 2 % 2 * 8 == diagonal)
            accumulator[IMAGINARY + i] -= accumulator[IMAGINARY + i];
    Store::run(accumulator, args, work, warp, buffer, amax);
    if (!work.is_mirrored) return;
#pragma unroll
    for (int i = 0; i < IMAGINARY; ++i) accumulator[IMAGINARY + i] = -accumulator[IMAGINARY + i];
    const auto top = index[0];
    const uint32 rows = work.rows;
    index[0] = index[1], index[1] = top, work.rows = work.columns, work.columns = rows;
    Store::Mirror::run(accumulator, args, work, warp, buffer, amax);
}

} // namespace blasplan
