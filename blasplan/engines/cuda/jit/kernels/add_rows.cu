// `AddRows` in rows.py. Each thread adds V elements of a row, so the order is that of A_INDEX.

constexpr int AHEAD = 4;  // rows that are asked for before the first is added

extern "C" __global__ void __launch_bounds__(THREADS)
    blasplan_add_rows(const __grid_constant__ Args args) {
    wait_for_turn();
    const Index thread = Index(blockIdx.x) * THREADS + threadIdx.x;
    if (thread >= Index(args.count)) return;
    Place at;
    unravel<0>(args, thread, at);
    at.index[0] *= STRIPED ? 1 : V;
    at.gap = STRIPED ? args.axes[0].extent : 1;
    at.end = args.columns;

    const int64 bound = offset_of<OFFSETS>(args, at);
    const int64 end = read<OFFSETS, int64>(args, bound + args.strides[OFFSETS::slot][1]);
    Math y[V] = {};
    for (int64 first = read<OFFSETS, int64>(args, bound); first < end; first += AHEAD) {
        int64 rows[AHEAD];
        Math x[AHEAD][V] = {};
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            const int64 term = min(first + i, end - 1);
            rows[i] = read<A_INDEX, int64>(args, term * args.strides[A_INDEX::slot][RANK]);
        }
#pragma unroll
        for (int i = 0; i < AHEAD; ++i)
            if (first + i < end) load<X>(x[i], args, at, rows[i] * args.strides[X::slot][RANK]);
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
#pragma unroll
            for (int j = 0; j < V; ++j) y[j] = y[j] + x[i][j];
        }
    }
    store<OUT>(y, args, at);
}
