// A batch of (M, K) by (K, N) products. Each thread computes ROWS by V elements of one result.
//
// Neighbouring threads share a matrix, so each byte comes from memory once and then from the L1
// cache. That needs neither shared memory nor a barrier, and works for any strides. But short
// unaligned rows move slowly that way. So where they make one run, a block takes whole MATRICES,
// and has that run in shared memory.

constexpr int UNITS = (N + V - 1) / V, BANDS = (M + ROWS - 1) / ROWS;

template <int KNOWN, class Op> int64 stride_of(const Args &args, int axis) {
    return KNOWN == RUNTIME ? args.strides[Op::slot][axis] : KNOWN;
}

inline void compute(const Args &args, Index thread, Peak &peak) {
    constexpr int GAP = STRIPED ? UNITS : 1;
    const int column = thread % UNITS * (STRIPED ? 1 : V), band = thread / UNITS % BANDS;
    auto has_row = [&](int i) { return (i + 1) * BANDS <= M || band + i * BANDS < M; };
    auto has_column = [&](int j) { return N % V == 0 || column + j * GAP < N; };
    auto always = [](int) { return true; };

    Place at;
    unravel<2>(args, thread / (UNITS * BANDS), at);
    const int64 a_row = stride_of<A_ROW, A>(args, 1), a_depth = stride_of<A_DEPTH, A>(args, RANK);
    const int64 b_column = stride_of<B_COLUMN, B>(args, 0),
                b_depth = stride_of<B_DEPTH, B>(args, RANK);
    const int64 a_start = offset_of<A, 2>(args, at) + band * a_row;
    const int64 b_start = offset_of<B, 2>(args, at) + column * b_column;

    Math y[ROWS][V] = {};
#pragma unroll
    for (int k = 0; k < K; k += DEPTH) {
        Math a[ROWS][DEPTH], b[B_ALONG_K ? V : DEPTH][B_ALONG_K ? DEPTH : V];
#pragma unroll
        for (int i = 0; i < ROWS; ++i) { // a row past the end reads the first again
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

// The block's matrices of an array, of SIZE elements each. With a SIZE of 0 they stay where they
// are.
template <class Op, int SIZE> struct Staged : Mirror<typename Op::Type, MATRICES * SIZE> {
    using Type = typename Op::Type;

    static Type *run(const Args &args) {
        return reinterpret_cast<Type *>(args.data[Op::slot]) + int64(blockIdx.x) * MATRICES * SIZE;
    }
    void stand_in(Args &args) {
        if constexpr (SIZE > 0) {
            Type *first = this->of(run(args)) - int64(blockIdx.x) * MATRICES * SIZE;
            args.data[Op::slot] = reinterpret_cast<char *>(first), args.strides[Op::slot][2] = SIZE;
        }
    }
    void load(const Args &args, uint32 matrices) {
        if constexpr (SIZE > 0) Staged::Mirror::template load<THREADS>(run(args), matrices * SIZE);
    }
    void store(const Args &args, uint32 matrices) {
        if constexpr (SIZE > 0) Staged::Mirror::template store<THREADS>(run(args), matrices * SIZE);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    blasplan_small(const __grid_constant__ Args args) {
    wait_for_turn();
    Peak peak;
    if constexpr (MATRICES > 0) {
        __shared__ Staged<A, A_SIZE> a;
        __shared__ Staged<B, B_SIZE> b;
        __shared__ Staged<OUT, OUT_SIZE> out;
        const Index first = Index(blockIdx.x) * MATRICES;
        const uint32 matrices = min(Index(args.axes[2].extent) - first, Index(MATRICES));
        Args own = args;
        a.stand_in(own), b.stand_in(own), out.stand_in(own);
        a.load(args, matrices), b.load(args, matrices);
        __syncthreads();
        if (threadIdx.x < matrices * UNITS * BANDS)
            compute(own, first * UNITS * BANDS + threadIdx.x, peak);
        __syncthreads();
        out.store(args, matrices);
    } else if (const Index thread = Index(blockIdx.x) * THREADS + threadIdx.x;
               thread < Index(args.count)) {
        compute(args, thread, peak);
    }
    peak.close();
}
