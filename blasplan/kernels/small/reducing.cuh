// The general kernel's sums, reduced as they are formed. Here axis 0 is M, and axis 1 is N.

#pragma once

#include "reduce/sweep.cuh"
#include "small/general.cuh"

namespace blasplan {

template <SweepConfig C, SmallTile T, class A, class B, class Epilogue, class Args>
void small_reducing(const Args &args) {
    Sweep<C, Epilogue>::run_grid(args, [&](auto &x, const auto &at) {
        // A row or a column past the end reads the first of the matrix.
        const Place<Args, 0> unused{};
        GeneralSums<T, A, B, Absent, typename Epilogue::Math, Args> own{args, unused};
#pragma unroll
        for (int i = 0; i < T.rows; ++i)
            own.rows[i] =
                offset_of<A, 2>(args, *at) + (at[i].end ? at[i].index[0] : 0) * A::stride(args, 0);
#pragma unroll
        for (int j = 0; j < T.columns; ++j)
            own.columns[j] = offset_of<B, 2>(args, *at) +
                             (at->has(j) ? at->index[1] + j * C.lanes : 0) * B::stride(args, 1);
        own.add_up();
        constexpr int V = T.columns;
        unrolled<T.rows * V>([&](int i) { x[i / V][i % V] = own.sums[i / V][i % V]; });
    });
}

} // namespace blasplan
