// What fixed.cuh computes, with the sides and strides as arguments.
//
// A K-major operand has the mode VECTOR however it is aligned: the kernel looks at that itself.
// With one column it looks at B's stride too. Any other B with that mode has whole vectors along N.

#pragma once

#include "small/tile.cuh"

namespace blasplan {

template <SmallTile T, class A, class B, class Weight, class Math, class Args> struct GeneralSums {
    static constexpr int ROWS = T.rows, V = T.columns;
    static constexpr bool IS_A_K_MAJOR = A::mode == VECTOR;
    static constexpr bool IS_B_N_MAJOR = !T.is_b_k_major && B::mode == VECTOR;
    static constexpr bool KNOWS_B_STRIDE = T.is_b_k_major && V > 1;

    const Args &args;
    const Place<Args, 0> &at;
    int64 rows[ROWS], columns[V]; // where each begins
    Math sums[ROWS][V] = {};
    int k = 0;

    template <class X> bool has_aligned_vectors() const {
        uint32 bytes = uint64(X::data(args));
#pragma unroll
        for (int d = 0; d < Args::RANK; ++d) bytes |= X::stride(args, d) * (X::bits / 8);
        return bytes % X::align == 0 && X::stride(args, Args::K) == 1;
    }

    // From k on, of the row or column that begins at `start`.
    template <class X, bool AT_ONCE, int COUNT>
    void load_along_k(Math (&values)[COUNT], int64 start, int64 stride) const {
        if constexpr (AT_ONCE) {
            read<X>(values, args, start + k, 1);
        } else {
#pragma unroll
            for (int d = 0; d < COUNT; ++d)
                values[d] = read<X, Math>(args, start + (k + d) * stride);
        }
    }

    // Add COUNT of K at a time, while so much is left.
    template <int COUNT, bool A_AT_ONCE, bool B_AT_ONCE> void advance() {
        const int64 a_stride = IS_A_K_MAJOR ? 1 : A::stride(args, Args::K);
        const int64 b_stride = KNOWS_B_STRIDE ? 1 : B::stride(args, Args::K);
        const int end = uint32(args.k) / COUNT * COUNT;
        constexpr int UNROLLED = COUNT == 1 ? 4 : V > 1 ? 1 : B_AT_ONCE && COUNT < 8 ? 4 : 2;
#pragma unroll UNROLLED
        for (; k < end; k += COUNT) {
            Math a[ROWS][COUNT], b[IS_B_N_MAJOR ? COUNT : V][IS_B_N_MAJOR ? V : COUNT];
#pragma unroll
            for (int i = 0; i < ROWS; ++i) load_along_k<A, A_AT_ONCE>(a[i], rows[i], a_stride);
            apply_weight<Weight>(a, args, at, k);
#pragma unroll
            for (int i = 0; i < (IS_B_N_MAJOR ? COUNT : V); ++i) {
                if constexpr (IS_B_N_MAJOR) read<B>(b[i], args, columns[0] + (k + i) * b_stride, 1);
                else load_along_k<B, B_AT_ONCE>(b[i], columns[i], b_stride);
            }
#pragma unroll
            for (int d = 0; d < COUNT; ++d)
#pragma unroll
                for (int i = 0; i < ROWS; ++i)
#pragma unroll
                    for (int j = 0; j < V; ++j)
                        multiply_add(sums[i][j], a[i][d], IS_B_N_MAJOR ? b[d][j] : b[j][d]);
        }
    }

    void add_up() {
        if (T.k > 1 && (!IS_A_K_MAJOR || has_aligned_vectors<A>())) {
            if constexpr (T.is_b_k_major)
                if (has_aligned_vectors<B>()) advance<T.k, IS_A_K_MAJOR, true>();
            if constexpr (IS_A_K_MAJOR && !KNOWS_B_STRIDE) advance<T.k, true, false>();
        }
        advance<1, false, false>();
    }
};

template <SmallTile T, class A, class B, class Weight, class Epilogue, class Args>
void small_general(const Args &args) {
    using Index = Args::Index;
    pdl_wait();
    typename Epilogue::Amax amax;
    if (const Index thread = global_thread<Args>(); thread < Index(args.count)) {
        auto at = Place<Args, 0>::template of_thread<T.columns, T.is_striped>(args, thread);
        const Index top = at.index[1], down = args.axes[1].extent;
        auto has_row = [&](int i) { return !i || top + i * down < Index(args.axes[1].valid); };

        // A row or a column past the end reads the first again.
        GeneralSums<T, A, B, Weight, typename Epilogue::Math, Args> own{args, at};
#pragma unroll
        for (int i = 0; i < T.rows; ++i)
            own.rows[i] = offset_of<A, 2>(args, at) +
                          (top + (has_row(i) ? i * down : 0)) * A::stride(args, 1);
#pragma unroll
        for (int j = 0; j < T.columns; ++j)
            own.columns[j] = offset_of<B, 2>(args, at) +
                             (at.index[0] + (at.has(j) ? j * at.gap : 0)) * B::stride(args, 0);
        own.add_up();

#pragma unroll
        for (int i = 0; i < T.rows; ++i) {
            at.index[1] = top + i * down;
            if (has_row(i)) finish<Epilogue>(own.sums[i], args, at, amax);
        }
    }
    amax.close();
}

} // namespace blasplan
