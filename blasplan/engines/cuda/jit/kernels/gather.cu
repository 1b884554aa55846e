// Copy the rows of X that A_INDEX names. X has `terms` rows, and any other index gives zeros.

extern "C" __global__ void __launch_bounds__(THREADS)
    blasplan_gather(const __grid_constant__ Args args) {
    wait_for_turn();
    const Index thread = Index(blockIdx.x) * THREADS + threadIdx.x;
    if (thread >= Index(args.count)) return;
    Place at;
    unravel<0>(args, thread, at);
    at.index[0] *= STRIPED ? 1 : V;
    at.gap = STRIPED ? args.axes[0].extent : 1;
    at.end = args.columns;

    const int64 row = read<A_INDEX, int64>(args, offset_of<A_INDEX>(args, at));
    Math y[V] = {};
    if (row >= 0 && row < args.terms) load<X>(y, args, at, row * args.strides[X::slot][RANK]);
    store<OUT>(y, args, at);
}
