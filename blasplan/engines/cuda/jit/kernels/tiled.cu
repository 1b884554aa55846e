// A product with packed weights. Loader warps bring stages of K to shared memory. Consumers decode
// the weights in registers, multiply, and finish each tile. Extents are arguments.

// A warp with so many sums needs some of the loaders' registers.
constexpr bool BORROWS = MULTIPLY == WGMMA && TILE_M >= 256;

// Several crews load weights, so that as many stages are always on their way. Each keeps to its own
// slots of the ring, as a barrier tells only odd laps from even ones.
inline void load_weights(const Args &args, const TensorMap &map, uint32 own) {
    // The cache may be filled while the kernel ahead still runs: what that writes goes there too.
    if constexpr (RAGGED == NO_GROUPS) {
        const Work ahead = Schedule(args).work_at(first_tile());
        for (int i = 0; i < 2; ++i)
            ScaleLoader::prefetch(args, ahead, ahead.first + own + i * CREWS);
        if constexpr (MAPS_CODES)
            if (in_crew() < 32 && is_elected())
                for (int top = 0; top < TILE_N; top += TILE_COLUMNS)
                    Box<CODES, 1>(map, args, ahead)
                        .prefetch((ahead.first + own) * STAGE_BYTES, weight_row(args, ahead, top));
    }
    wait_for_turn();
    const float global = GLOBAL::present ? read<GLOBAL, float>(args, 0) : 1;
    Turn<STAGES> turn;
    each_tile(args, [&](const Work &work) {
#pragma unroll 1
        for (uint32 stage = work.first; stage < work.last; ++stage, turn.advance()) {
            if (turn.slot % CREWS != own) continue;
            ScaleLoader scales;
            scales.load(args, work, stage);
            Barrier &full = shared().weights.when_empty(turn);
            load_codes(args, map, work, stage, turn.slot, full);
            scales.store(args, work, stage, turn.slot, global);
            full.arrive();
        }
    });
}

inline void load_activations(const Args &args, const TensorMap &map) {
    if constexpr (MAPS_A) asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
    wait_for_turn();
    Turn<A_STAGES> turn;
    each_tile(args, [&](const Work &work) {
#pragma unroll 1
        for (uint32 term = work.first * DEPTH; term < work.last * DEPTH; term += A_DEPTH)
            load_panels(args, map, work, term, turn);
    });
}

inline void consume(const Args &args) {
    // Teams take the stages in turn, without regard to where a tile ends.
    uint32 skipped = TEAMS > 1 ? warp() / TEAM_WARPS : 0;
    Turn<STAGES> turn{skipped};
    Turn<A_STAGES> slab_turn;
    Peak peak;
    each_tile(args, [&](const Work &work) {
        Multiply<MULTIPLY> multiply;
        Barrier *running = shared().slabs.empty; // a slab is given back once the next has started
        uint32 stage = work.first + skipped;
#pragma unroll 1
        for (; stage < work.last; stage += TEAMS, turn.advance(TEAMS)) {
            Barrier &empty = shared().weights.when_full(turn);
            Weights weights(turn.slot);
#pragma unroll
            for (int slab = 0; slab < DEPTH / SLAB; ++slab) {
                if constexpr (BY_SLAB) {
                    Barrier &next = shared().slabs.when_full(slab_turn);
                    multiply.add(weights, slab, shared().a[slab_turn.slot], 0);
                    finish_reading();
                    running->arrive(slab || stage > work.first);
                    running = &next, slab_turn.advance();
                } else {
                    multiply.add(weights, slab, shared().a[turn.slot], slab * SLAB / Panel::terms);
                }
            }
            if constexpr (!BY_SLAB) multiply.wait(), finish_reading();
            empty.arrive();
        }
        skipped = stage - work.last;
        const Sums &sums = multiply.finished();
        if constexpr (BY_SLAB) running->arrive(work.first < work.last);
        drain(sums, args, work, peak);
    });
    peak.close();
}

extern "C" __global__ void __launch_bounds__(BLOCK, 1)
    blasplan_tiled(const __grid_constant__ Args args, const __grid_constant__ TensorMap a,
                   const __grid_constant__ TensorMap codes) {
    if (threadIdx.x == 0) shared().weights.init(CREW + !BY_SLAB, TEAM_WARPS);
    if (threadIdx.x == 32 && BY_SLAB) shared().slabs.init(1, TEAM_WARPS);
    if constexpr (MAPS_A || MAPS_CODES) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    if (const int loader = warp() - CONSUMERS / 32; loader >= 0) {
        if constexpr (BORROWS) asm volatile("setmaxnreg.dec.sync.aligned.u32 88;");
        if (loader < CREWS * CREW) load_weights(args, codes, loader / CREW);
        if (loader == CREWS * CREW) load_activations(args, a);
        if constexpr (!MAPS_A || !MAPS_CODES) asm volatile("cp.async.wait_all;" ::: "memory");
    } else {
        if constexpr (BORROWS) asm volatile("setmaxnreg.inc.sync.aligned.u32 208;");
        fill_table();
        wait_for_turn();
        consume(args);
    }
}
