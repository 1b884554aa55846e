// A product with packed weights. Four warps load stages of K into shared memory; the others decode
// the weights in registers, multiply, and finish each tile. Extents are arguments.

// A warp with so many sums needs some of the loaders' registers.
constexpr bool BORROWS = MULTIPLY == WGMMA && PER_WARP * TILE_M >= 256;

// The cache may be filled while the kernel ahead still runs: what that writes goes there too.
inline void warm_up(const Args &args, const TensorMap &a, const TensorMap &codes) {
    const Work work = work_at(args, first_tile());
    if constexpr (MAPS_A)
        if (loader() == 0) asm volatile("prefetch.tensormap [%0];" ::"l"(&a));
    for (uint32 i = 0; i < LOOKAHEAD && work.first + i < work.last; ++i) {
        if constexpr (MAPS_CODES)
            if (loader() == 32 && i < EARLY) Box<CODES, 1>(codes, args, work).prefetch((work.first + i) * STAGE_BYTES);
        ScaleLoader::prefetch(args, work, work.first + i);
    }
}

inline void load(const Args &args, const TensorMap &a, const TensorMap &codes) {
    const float global = GLOBAL::present ? read<GLOBAL, float>(args, 0) : 1;
    Turn<STAGES> turn;
    Turn<A_STAGES> a_turn;
    each_tile(args, [&](const Work &work) {
        ScaleLoader scales;
        scales.load(args, work, work.first);
#pragma unroll 1
        for (uint32 stage = work.first; stage < work.last; ++stage, turn.advance()) {
            Barrier &full = shared().weights.when_empty(turn);
            load_codes(args, codes, work, stage, turn.slot, full);
            load_activations(args, a, work, stage * DEPTH, a_turn);
            scales.store(turn.slot, global);
            full.arrive();
            if (stage + 1 < work.last) scales.load(args, work, stage + 1);
#pragma unroll 1
            for (uint32 term = A_DEPTH; term < DEPTH; term += A_DEPTH)
                load_activations(args, a, work, stage * DEPTH + term, a_turn);
        }
    });
    if constexpr (!MAPS_A || !MAPS_CODES) asm volatile("cp.async.wait_all;" ::: "memory");
}

inline void consume(const Args &args) {
    // Teams take the stages in turn, without regard to where a tile ends.
    uint32 skipped = threadIdx.x / 32 / TEAM_WARPS;
    Turn<STAGES> turn{skipped};
    Turn<A_STAGES> a_turn{skipped};
    Peak peak;
    each_tile(args, [&](const Work &work) {
        Multiply<MULTIPLY> multiply;
        Barrier *in_use = nullptr;  // by the slab that may still be running
        uint32 stage = work.first + skipped;
#pragma unroll 1
        for (; stage < work.last; stage += TEAMS, turn.advance(TEAMS)) {
            Barrier &empty = shared().weights.when_full(turn);
#pragma unroll
            for (int term = 0; term < DEPTH; term += A_DEPTH, a_turn.advance(TEAMS)) {
                Barrier &a_empty = shared().activations.when_full(a_turn);
#pragma unroll
                for (int i = 0; i < A_DEPTH; i += SLAB) {
                    multiply.add(turn.slot, (term + i) / SLAB, &shared().a[a_turn.slot][i / Panel::terms]);
                    if (i == 0 && (term || in_use)) release(*in_use);
                }
                in_use = &a_empty;
            }
            release(empty);
        }
        skipped = stage - work.last;
        const Sums &sums = multiply.finished();
        if (in_use) release(*in_use);
        drain(sums, args, work, peak);
    });
    peak.close();
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + LOADERS, RESIDENTS)
    blasplan_tiled(const __grid_constant__ Args args, const __grid_constant__ TensorMap a,
                   const __grid_constant__ TensorMap codes) {
    if (threadIdx.x == 0) shared().weights.init(LOADERS);
    if (threadIdx.x == 32) shared().activations.init(A_FILLERS);
    if constexpr (MAPS_A || MAPS_CODES) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    if (threadIdx.x >= CONSUMERS) warm_up(args, a, codes);
    __syncthreads();
    if (threadIdx.x >= CONSUMERS) {
        if constexpr (BORROWS) asm volatile("setmaxnreg.dec.sync.aligned.u32 88;");
        wait_for_turn();
        if (TRIGGER == 1 && __CUDA_ARCH__ == 900) asm volatile("griddepcontrol.launch_dependents;");
        load(args, a, codes);
    } else {
        if constexpr (BORROWS) asm volatile("setmaxnreg.inc.sync.aligned.u32 208;");
        fill_table();
        wait_for_turn();
        if (TRIGGER && __CUDA_ARCH__ == 900) asm volatile("griddepcontrol.launch_dependents;");
        consume(args);
    }
}
