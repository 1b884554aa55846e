// One sweep over strided memory. Each thread takes V elements of a row. Extents are arguments.

// The gradients of both halves of a gate, from that of its result.
template <class W> void ungate(W (&y)[V], const Args &args, const Place &at) {
    W saved[V], up[V];
    load<AUX>(saved, args, at), load<UP>(up, args, at);
#pragma unroll
    for (int j = 0; j < V; ++j) {
        const W x = saved[j], through = y[j] * up[j];
        if constexpr (ACTIVATION == RELU) {
            up[j] = y[j] * (x < 0 ? W(0) : x), y[j] = x <= 0 ? W(0) : through;
        } else {
            W slope, g = gate(x, slope);
            up[j] = y[j] * (x * g), y[j] = through * (g + x * slope);
        }
    }
    store<OUT>(y, args, at), store<UP_OUT>(up, args, at);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    blasplan_pass(const __grid_constant__ Args args) {
    wait_for_turn();
    Peak peak;
#pragma unroll 2
    for (int round = 0; round < ROUNDS; ++round) {
        Index thread = (Index(blockIdx.x) * ROUNDS + round) * THREADS + threadIdx.x;
        if (thread >= Index(args.count)) break;
        Place at;
        unravel<0>(args, thread, at);
        at.index[LANE] *= STRIPED ? 1 : V;
        at.gap = STRIPED ? args.axes[LANE].extent : 1;
        at.end = args.columns;

        Math y[V];
#pragma unroll
        for (int j = 0; j < V; ++j) y[j] = Math(FILL);
        if constexpr (SUMS) {
#pragma unroll 8
            for (int64 term = 0; term < args.terms; ++term) {
                Math x[V];
                load<X>(x, args, at, term * args.strides[X::slot][RANK]);
#pragma unroll
                for (int j = 0; j < V; ++j) y[j] = y[j] + x[j];
            }
        } else if constexpr (X::present) {
            Place source = at;
            if constexpr (CUT) {
                source.end = args.axes[LANE].valid;
#pragma unroll
                for (int d = 0; d < RANK; ++d)
                    if (at.index[d] >= Index(args.axes[d].valid)) source.end = 0;
            }
            load<X>(y, args, source);
        }
        if constexpr (UP_OUT::present) ungate(y, args, at);
        else finish(y, args, at, peak);
    }
    peak.close();
}
