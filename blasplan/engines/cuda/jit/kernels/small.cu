// A batch of (M, K) by (K, N) products. Each thread computes ROWS by V elements of one result.
//
// Neighbouring threads share a matrix, so each byte comes from memory once and then from the L1
// cache. That needs neither shared memory nor a barrier, and works for any strides.

constexpr int UNITS = (N + V - 1) / V, BANDS = (M + ROWS - 1) / ROWS;

template <int KNOWN, class Op> int64 stride_of(const Args &args, int axis) {
    return KNOWN == RUNTIME ? args.strides[Op::slot][axis] : KNOWN;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    blasplan_small(const __grid_constant__ Args args) {
    wait_for_turn();
    Peak peak;
    Index thread = Index(blockIdx.x) * THREADS + threadIdx.x;
    if (thread < Index(args.count)) {
        constexpr int GAP = STRIPED ? UNITS : 1;
        const int column = thread % UNITS * (STRIPED ? 1 : V), band = thread / UNITS % BANDS;
        auto has_row = [&](int i) { return (i + 1) * BANDS <= M || band + i * BANDS < M; };
        auto has_column = [&](int j) { return N % V == 0 || column + j * GAP < N; };
        auto always = [](int) { return true; };

        Place at;
        unravel<2>(args, thread / (UNITS * BANDS), at);
        const int64 a_row = stride_of<A_ROW, A>(args, 1),
                    a_depth = stride_of<A_DEPTH, A>(args, RANK);
        const int64 b_column = stride_of<B_COLUMN, B>(args, 0),
                    b_depth = stride_of<B_DEPTH, B>(args, RANK);
        const int64 a_start = offset_of<A, 2>(args, at) + band * a_row;
        const int64 b_start = offset_of<B, 2>(args, at) + column * b_column;

        Math y[ROWS][V] = {};
#pragma unroll
        for (int k = 0; k < K; k += DEPTH) {
            Math a[ROWS][DEPTH], b[B_ALONG_K ? V : DEPTH][B_ALONG_K ? DEPTH : V];
#pragma unroll
            for (int i = 0; i < ROWS; ++i) {  // a row past the end reads the first again
                int64 row = a_start + (has_row(i) ? i * BANDS * a_row : 0);
                gather<A>(a[i], args, row + k * a_depth, a_depth, always);
            }
            weigh<WEIGHT>(a, args, at, k);
#pragma unroll
            for (int i = 0; i < (B_ALONG_K ? V : DEPTH); ++i) {
                if constexpr (B_ALONG_K)
                    gather<B>(b[i], args, b_start + (has_column(i) ? i * GAP * b_column : 0) + k, 1,
                              always);
                else gather<B>(b[i], args, b_start + (k + i) * b_depth, GAP * b_column, has_column);
            }
#pragma unroll
            for (int d = 0; d < DEPTH; ++d)
#pragma unroll
                for (int i = 0; i < ROWS; ++i)
#pragma unroll
                    for (int j = 0; j < V; ++j)
                        multiply_add(y[i][j], a[i][d], B_ALONG_K ? b[j][d] : b[d][j]);
        }

        at.index[0] = column, at.gap = GAP, at.end = N;
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            at.index[1] = band + i * BANDS;
            if (has_row(i)) finish(y[i], args, at, peak);
        }
    }
    peak.close();
}
