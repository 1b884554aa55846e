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

constexpr bool IS_SKEWED = X::mode == RUN && X::bits == 16 && X::align % 16 > 1 && V == 8;
constexpr int FEW_BLOCKS = 1024; // which a large GPU runs all at once

// An unaligned run of 16 bytes, from the aligned pieces in which it lies.
template <class Op> void load_in_pieces(Math (&y)[V], const Args &args, const Place &at) {
    const int count = at.has(0) ? min(at.end - at.index[LANE], Index(V)) : 0;
    const char *first = args.data[Op::slot] + offset_of<Op>(args, at) * 2;
    const uint32 skew = reinterpret_cast<uint64>(first) % 16;
    const auto from = reinterpret_cast<const uint4 *>(first - skew);
    uint4 pieces[2] = {};
    if (count > 0) pieces[0] = from[0];
    if (skew + 2 * count > 16) pieces[1] = from[1];
    uint32 words[8];
    memcpy(words, pieces, sizeof(words));
#pragma unroll
    for (int step = 2; step > 0; --step)
#pragma unroll
        for (int i = 0; i < 4 + step; ++i) words[i] = skew & 4 * step ? words[i + step] : words[i];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], 8 * (skew & 2));
    typename Op::Type elements[8];
    memcpy(elements, words, sizeof(elements));
#pragma unroll
    for (int j = 0; j < V; ++j) y[j] = j < count ? value_of<Op, Math>(elements[j]) : Math(0);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    blasplan_pass(const __grid_constant__ Args args) {
    // The next kernel's early start hides a brief sweep, but slows a long one.
    gridDim.x <= FEW_BLOCKS ? wait_for_turn() : wait_for_turn<false>();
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
            if constexpr (IS_SKEWED) load_in_pieces<X>(y, args, source);
            else load<X>(y, args, source);
        }
        if constexpr (UP_OUT::present) ungate(y, args, at);
        else finish(y, args, at, peak);
    }
    peak.close();
}
