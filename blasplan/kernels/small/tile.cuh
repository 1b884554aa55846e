// What the two kernels for small matrices share. Axis 0 is N, axis 1 is M, and the batch follows.

#pragma once

#include "common/epilogue.cuh"

namespace blasplan {

// What one thread computes of one result.
struct SmallTile {
    int rows, columns;
    int k;           // that it loads at once
    bool is_striped; // its columns are spread across the row, and not neighbours
    bool is_b_k_major;
};

// Spelled out, as these kernels are compiled without contraction.
inline void multiply_add(float &sum, float x, float y) { sum = fmaf(x, y, sum); }
inline void multiply_add(double &sum, double x, double y) { sum = fma(x, y, sum); }

// Multiply the elements from k on, in each of a thread's rows, by those of its matrix's weight.
template <class Weight, class W, int ROWS, int COUNT, class Args>
void apply_weight(W (&rows)[ROWS][COUNT], const Args &args, const Place<Args, 0> &at, int k) {
    if constexpr (Weight::present) {
        const int64 start = offset_of<Weight, 2>(args, at), stride = Weight::stride(args, Args::K);
#pragma unroll
        for (int d = 0; d < COUNT; ++d) {
            const W weight = read<Weight, W>(args, start + (k + d) * stride);
#pragma unroll
            for (int i = 0; i < ROWS; ++i) rows[i][d] = rows[i][d] * weight;
        }
    }
}

} // namespace blasplan
