// `Weigh` in rows.py. LANES threads share a row: one warp, or the whole block.

inline Math across_lanes(Math x) {
    for (int step = 16; step; step /= 2) x += __shfl_xor_sync(~0u, x, step);
    if constexpr (LANES > 32) {
        __shared__ Math parts[LANES / 32];
        if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = x;
        __syncthreads();
        x = 0;
        for (int warp = 0; warp < LANES / 32; ++warp) x += parts[warp];
    }
    return x;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    blasplan_weigh(const __grid_constant__ Args args) {
    wait_for_turn();
    const Index thread = Index(blockIdx.x) * THREADS + threadIdx.x;
    if (thread >= Index(args.count)) return;
    Place at;
    unravel<0>(args, thread, at);
    at.index[0] *= STRIPED ? 1 : V;
    at.gap = STRIPED ? LANES : 1;
    at.end = args.columns;

    bool is_owned = true;
    if constexpr (OFFSETS::present) is_owned = int64(at.index[1]) < read<OFFSETS, int64>(args, 0);
    const Math weight = is_owned ? read<ALPHA, Math>(args, offset_of<ALPHA, 1>(args, at)) : 0;
    Math dot = 0;
    for (; at.index[0] < at.end; at.index[0] += LANES * V) {
        Math x[V] = {}, a[V] = {};
        if (is_owned) load<X>(x, args, at), load<A>(a, args, at);
#pragma unroll
        for (int j = 0; j < V; ++j) dot += x[j] * a[j], x[j] *= weight, a[j] *= weight;
        store<OUT>(x, args, at);
        if constexpr (AUX::present) store<AUX>(a, args, at);
    }
    dot = across_lanes(dot);
    if (threadIdx.x % LANES == 0) {
        auto dots = reinterpret_cast<DOTS::Type *>(args.data[DOTS::slot]);
        dots[offset_of<DOTS, 1>(args, at)] = convert<DOTS::Type>(dot);
    }
}
