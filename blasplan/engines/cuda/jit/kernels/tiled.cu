// A product with packed weights. Four warps load stages of K into shared memory; the others decode
// the weights in registers, multiply, and finish each tile. Extents are arguments.

// A warp with so many sums needs some of the loaders' registers.
constexpr bool BORROWS = MULTIPLY == WGMMA && PER_WARP * TILE_M >= 256;

// Three warps load weights, so that several stages are always on their way. Each keeps to its own
// slots of the ring, as a barrier tells only odd laps from even ones.
constexpr int WEIGHT_LOADERS = 3;

inline void load_weights(const Args &args, const TensorMap &map, uint32 own) {
    // The cache may be filled while the kernel ahead still runs: what that writes goes there too.
    const Work ahead = work_at(args, first_tile());
    for (int i = 0; i < AHEAD; ++i) ScaleLoader::prefetch(args, ahead, ahead.first + own + i * WEIGHT_LOADERS);
    if constexpr (MAPS_CODES)
        if (own < EARLY && is_elected()) Box<CODES, 1>(map, args, ahead).prefetch((ahead.first + own) * STAGE_BYTES);
    wait_for_turn();
    const float global = GLOBAL::present ? read<GLOBAL, float>(args, 0) : 1;
    Turn<STAGES> turn;
    each_tile(args, [&](const Work &work) {
#pragma unroll 1
        for (uint32 stage = work.first; stage < work.last; ++stage, turn.advance()) {
            if (turn.slot % WEIGHT_LOADERS != own) continue;
            ScaleLoader scales;
            scales.load(args, work, stage);
            Barrier &full = shared().weights.when_empty(turn);
            load_codes(args, map, work, stage, turn.slot, full);
            if (AHEAD) scales.prefetch(args, work, stage + AHEAD * WEIGHT_LOADERS);
            scales.store(args, work, stage, turn.slot, global);
            signal(full);
        }
    });
}

inline void load_activations(const Args &args, const TensorMap &map) {
    if constexpr (MAPS_A) asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
    wait_for_turn();
    if (TRIGGER && __CUDA_ARCH__ == 900) asm volatile("griddepcontrol.launch_dependents;");
    Turn<A_STAGES> turn;
    each_tile(args, [&](const Work &work) {
#pragma unroll 1
        for (uint32 term = work.first * DEPTH; term < work.last * DEPTH; term += A_DEPTH)
            load_panels(args, map, work, term, turn);
    });
}

// Where a stage of activations is one slab, it is given back only once the next has been started.
constexpr bool LAGS = A_DEPTH == SLAB;

inline void consume(const Args &args) {
    // Teams take the stages in turn, without regard to where a tile ends.
    uint32 skipped = TEAMS > 1 ? warp() / TEAM_WARPS : 0;
    Turn<STAGES> turn{skipped};
    Turn<A_STAGES> a_turn{skipped};
    Peak peak;
    each_tile(args, [&](const Work &work) {
        Multiply<MULTIPLY> multiply;
        Barrier *in_use = shared().activations.empty;  // by the slab that may still be running
        const uint32 first = work.first + skipped;
        uint32 stage = first;
#pragma unroll 1
        for (; stage < work.last; stage += TEAMS, turn.advance(TEAMS)) {
            Barrier &empty = shared().weights.when_full(turn);
            if constexpr (!LAGS) a_turn = {turn.slot, turn.lap};  // the two rings turn together
#pragma unroll
            for (int term = 0; term < DEPTH; term += A_DEPTH, a_turn.advance(TEAMS)) {
                Barrier &a_empty = shared().activations.when_full(a_turn);
#pragma unroll
                for (int i = 0; i < A_DEPTH; i += SLAB) {
                    multiply.add(turn.slot, (term + i) / SLAB, shared().a[a_turn.slot], i / Panel::terms);
                    if (LAGS) signal(*in_use, term || stage > first);
                }
                in_use = &a_empty;
            }
            signal(empty);
            if (!LAGS) multiply.wait(), signal(*in_use);
        }
        skipped = stage - work.last;
        const Sums &sums = multiply.finished();
        signal(*in_use, LAGS && stage > first);
        drain(sums, args, work, peak);
    });
    peak.close();
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + LOADERS, 1)
    blasplan_tiled(const __grid_constant__ Args args, const __grid_constant__ TensorMap a,
                   const __grid_constant__ TensorMap codes) {
    if (threadIdx.x == 0) shared().weights.init();
    if (threadIdx.x == 32) shared().activations.init();
    if constexpr (MAPS_A || MAPS_CODES) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    if (const int loader = warp() - CONSUMERS / 32; loader >= 0) {
        if constexpr (BORROWS) asm volatile("setmaxnreg.dec.sync.aligned.u32 88;");
        if (loader < WEIGHT_LOADERS) load_weights(args, codes, loader);
        if (loader == 3) load_activations(args, a);
        if constexpr (!MAPS_A || !MAPS_CODES) asm volatile("cp.async.wait_all;" ::: "memory");
    } else {
        if constexpr (BORROWS) asm volatile("setmaxnreg.inc.sync.aligned.u32 208;");
        fill_table();
        wait_for_turn();
        consume(args);
    }
}
