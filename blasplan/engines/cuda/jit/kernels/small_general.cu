// What small.cu computes, with the sides and strides as arguments: N is `columns`, K is `terms`,
// and M is the valid part of axis 1. Each thread computes ROWS by V elements of one result.

// A, and B if B_ALONG_K, is a RUN along K however it is aligned: the kernel looks at that itself.
// With one column it looks at B's stride too. Any other B that is a RUN has whole ones along N.
constexpr bool A_ALONG_K = A::mode == RUN, B_ACROSS = !B_ALONG_K && B::mode == RUN;
constexpr bool B_STRIDE_KNOWN = B_ALONG_K && V > 1;

template <class Op> bool has_aligned_runs(const Args &args) {
    uint32 bytes = uint64(args.data[Op::slot]);
#pragma unroll
    for (int d = 0; d < RANK; ++d) bytes |= args.strides[Op::slot][d] * (Op::bits / 8);
    return bytes % Op::align == 0 && args.strides[Op::slot][RANK] == 1;
}

// The terms from k on, of the row or column that begins at `start`.
template <class Op, bool AT_ONCE, int COUNT>
void load_terms(Math (&values)[COUNT], const Args &args, int64 start, int64 stride, int k) {
    if constexpr (AT_ONCE) {
        gather<Op>(values, args, start + k, 1, [](int) { return true; });
    } else {
#pragma unroll
        for (int d = 0; d < COUNT; ++d) values[d] = read<Op, Math>(args, start + (k + d) * stride);
    }
}

struct Tile {
    const Place &at;
    int64 rows[ROWS], columns[V];  // where each begins
    Math sums[ROWS][V] = {};
    int k = 0;

    // Add COUNT terms at a time, while so many are left.
    template <int COUNT, bool A_AT_ONCE, bool B_AT_ONCE> void advance(const Args &args) {
        const int64 a_stride = A_ALONG_K ? 1 : args.strides[A::slot][RANK];
        const int64 b_stride = B_STRIDE_KNOWN ? 1 : args.strides[B::slot][RANK];
        const int end = uint32(args.terms) / COUNT * COUNT;
        constexpr int UNROLLED = COUNT == 1 ? 4 : V > 1 ? 1 : B_AT_ONCE && COUNT < 8 ? 4 : 2;
#pragma unroll UNROLLED
        for (; k < end; k += COUNT) {
            Math a[ROWS][COUNT], b[B_ACROSS ? COUNT : V][B_ACROSS ? V : COUNT];
#pragma unroll
            for (int i = 0; i < ROWS; ++i)
                load_terms<A, A_AT_ONCE>(a[i], args, rows[i], a_stride, k);
            weigh<WEIGHT>(a, args, at, k);
#pragma unroll
            for (int i = 0; i < (B_ACROSS ? COUNT : V); ++i) {
                if constexpr (B_ACROSS)
                    gather<B>(b[i], args, columns[0] + (k + i) * b_stride, 1,
                              [](int) { return true; });
                else load_terms<B, B_AT_ONCE>(b[i], args, columns[i], b_stride, k);
            }
#pragma unroll
            for (int d = 0; d < COUNT; ++d)
#pragma unroll
                for (int i = 0; i < ROWS; ++i)
#pragma unroll
                    for (int j = 0; j < V; ++j)
                        multiply_add(sums[i][j], a[i][d], B_ACROSS ? b[d][j] : b[j][d]);
        }
    }

    void add_up(const Args &args) {
        if (DEPTH > 1 && (!A_ALONG_K || has_aligned_runs<A>(args))) {
            if constexpr (B_ALONG_K)
                if (has_aligned_runs<B>(args)) advance<DEPTH, A_ALONG_K, true>(args);
            if constexpr (A_ALONG_K && !B_STRIDE_KNOWN) advance<DEPTH, true, false>(args);
        }
        advance<1, false, false>(args);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    blasplan_small_general(const __grid_constant__ Args args) {
    wait_for_turn();
    Peak peak;
    Index thread = Index(blockIdx.x) * THREADS + threadIdx.x;
    if (thread < Index(args.count)) {
        Place at;
        unravel<0>(args, thread, at);
        at.index[0] *= STRIPED ? 1 : V;
        at.gap = STRIPED ? args.axes[0].extent : 1;
        at.end = args.columns;
        const Index band = at.index[1], bands = args.axes[1].extent;
        auto has_row = [&](int i) { return !i || band + i * bands < Index(args.axes[1].valid); };

        Tile tile{at};  // a row or a column past the end reads the first again
#pragma unroll
        for (int i = 0; i < ROWS; ++i)
            tile.rows[i] = offset_of<A, 2>(args, at) +
                           (band + (has_row(i) ? i * bands : 0)) * args.strides[A::slot][1];
#pragma unroll
        for (int j = 0; j < V; ++j)
            tile.columns[j] =
                offset_of<B, 2>(args, at) +
                (at.index[0] + (at.has(j) ? j * at.gap : 0)) * args.strides[B::slot][0];
        tile.add_up(args);

#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            at.index[1] = band + i * bands;
            if (has_row(i)) finish(tile.sums[i], args, at, peak);
        }
    }
    peak.close();
}
