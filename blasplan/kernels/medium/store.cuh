// The epilogue store. Sums go through shared memory first. A thread then gets neighbours of a row.
// Where the result's rows are not aligned it gets rows of one column instead, so that the warp's
// narrow stores still coalesce. A flat tile goes to shared memory once more, to leave in aligned
// pieces.

#pragma once

#include "common/epilogue.cuh"
#include "common/staging.cuh"
#include "medium/panels.cuh"

namespace blasplan {

template <MediumConfig C, class Epilogue> struct MediumStore {
    using Math = Epilogue::Math;
    using Result = Epilogue::Result;
    using Threads = TileThreads<C>;
    template <int COUNT>
    using Some = Vector<Math, COUNT, (sizeof(Math[COUNT]) < 16 ? sizeof(Math[COUNT]) : 16)>;
    static constexpr int V = C.width, LANE = C.has_aligned_rows;

    Math sums[C.held_m][C.sums_pitch];
    StagedRun<typename Result::Type, C.is_flat * C.m * C.n> results;

    template <class Accumulator> void stage(const Accumulator &from) {
        using Real = Accumulator::Real;
        constexpr int BLOCK_ROWS = Accumulator::BLOCK_ROWS;
#pragma unroll
        for (int i = 0; i < Accumulator::DOWN; ++i)
#pragma unroll
            for (int j = 0; j < Accumulator::ACROSS; ++j)
#pragma unroll
                for (int row = 0; row < BLOCK_ROWS; row += 8) {
                    if (!from.has_rows(BLOCK_ROWS * i + row)) continue;
                    const Real *own = &from.blocks[i][j][row / 4];
                    Some<2> two;
#pragma unroll
                    for (int n = 0; n < 2; ++n)
                        two.elements[n] =
                            convert<Math>(Complex<Real>(own[n], own[n + 2 * is_complex<Math>]));
                    Math *place = &sums[from.top + from.g + BLOCK_ROWS * i + row]
                                       [from.left + 2 * from.t + 8 * j];
                    *reinterpret_cast<Some<2> *>(place) = two;
                }
    }

    void run(const auto &args, const auto &corner, uint32 rows, uint32 columns) {
        const uint32 gap = LANE ? 1 : (rows + V - 1) / V, across = LANE ? C.n / V : columns;
        const uint32 reciprocal = LANE ? (1 << 20) / across + 1 : __fdividef(1 << 20, across) + 2;
        const auto first = Result::data(args) + offset_of<Result>(args, corner);
        const uint32 items = (LANE ? rows : gap) * across;
        typename Epilogue::Amax amax;
#pragma unroll 1
        for (uint32 item = Threads::own(); item < items; item += Threads::COUNT) {
            const uint32 row = item * reciprocal >> 20;
            const uint32 column = (item - row * across) * (LANE ? V : 1);
            if (LANE && column >= columns) continue;
            const auto sum = [&](int j) { return &sums[row + j * gap][column]; };
            Some<V> x;
            if constexpr (LANE) x = *reinterpret_cast<const Some<V> *>(sum(0));
#pragma unroll
            for (int j = 0; j < V * !LANE; ++j)
                x.elements[j] = reinterpret_cast<const Some<1> *>(sum(j))->elements[0];
            auto at = corner;
            at.gap = gap, at.end = corner.index[LANE] + (LANE ? columns : rows);
            at.index[0] += row, at.index[1] += column;
            if constexpr (C.is_flat) {
                Math y[V];
                compute<Epilogue, Result, true>(y, x.elements, x.elements, args, at, amax);
#pragma unroll
                for (int j = 0; j < V; ++j) // rows past the end have room, and never leave
                    results.of(first)[item + j * gap * columns] = element_of<Result>(y[j]);
            } else {
                finish<Epilogue>(x.elements, args, at, amax);
            }
        }
        amax.close();
        if constexpr (C.is_flat) {
            Threads::sync();
            results.template store<Threads::COUNT>(first, rows * columns);
        }
    }
};

} // namespace blasplan
