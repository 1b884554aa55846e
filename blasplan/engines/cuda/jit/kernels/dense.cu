// A product of 16-bit operands on tensor cores. Loader warps bring stages of K to shared memory.
// The others multiply those, and finish each tile. Extents are arguments.

// Warps with so many sums need some of the loaders' registers.
constexpr bool BORROWS = TILE_M * TILE_N > 128 * 128;

// Each crew keeps to its own slots of the ring, as a barrier tells only odd laps from even ones.
inline void load(const Args &args, const TensorMap &a_map, const TensorMap &b_map, uint32 own) {
    if constexpr (A_METHOD == MAPPED) asm volatile("prefetch.tensormap [%0];" ::"l"(&a_map));
    if constexpr (B_METHOD == MAPPED) asm volatile("prefetch.tensormap [%0];" ::"l"(&b_map));
    wait_for_turn();
    Turn<STAGES> turn;
    each_tile(args, [&](const Work &work) {
        const Loader<A, A_INDEX, 0, A_METHOD, A_ACROSS> a(args, a_map, work);
        const Loader<B, B_INDEX, 1, B_METHOD, B_ACROSS> b(args, b_map, work);
#pragma unroll 1
        for (uint32 term = work.start; term < work.end; term += DEPTH, turn.advance()) {
            if (turn.slot % CREWS != own) continue;
            Barrier &full = shared().ring.when_empty(turn);
            Stage &stage = shared().stages[turn.slot];
            b.start(stage.b, term, full), a.start(stage.a, term, full);
            if (uses(COPIED) || (COPIES && work.end - term < DEPTH)) full.expect_copies();
            a.complete(stage.a, term), b.complete(stage.b, term);
            if constexpr (uses(SINGLY) && __CUDA_ARCH__ == 900)
                asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
            full.arrive();
        }
    });
    if constexpr (COPIES) asm volatile("cp.async.wait_all;" ::: "memory");
}

// Warps multiply even if they have no rows. Tiles that share a matrix find it in the cache only
// while they keep in step, so a half-empty one must take as long as any other.
inline void consume(const Args &args, uint32 warp) {
    wait_for_turn();
    auto &ring = shared().ring;
    Turn<STAGES> turn;
    Peak peak;
    each_tile(args, [&](const Work &work) {
        Multiply<MULTIPLY> multiply;
        Barrier *running = ring.empty; // a stage is given back once the next has started
#pragma unroll 1
        for (uint32 stage = 0; stage < work.last; ++stage, turn.advance()) {
            Barrier &empty = ring.when_full(turn);
            multiply.add(shared().stages[turn.slot], warp);
            if constexpr (multiply.IS_LATE) running->arrive(stage), running = &empty;
            else empty.arrive();
        }
        multiply.wait();
        if constexpr (multiply.IS_LATE) running->arrive(work.last);
        if constexpr (IS_LIGHT) drain_results(multiply.sums, args, work, warp);
        else drain_sums(multiply.sums, args, work, warp, peak);
    });
    peak.close();
}

extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENTS)
    blasplan_dense(const __grid_constant__ Args args, const __grid_constant__ TensorMap a,
                   const __grid_constant__ TensorMap b) {
    if (threadIdx.x == 0) shared().ring.init(CREW, WARPS);
    if constexpr (uses(MAPPED)) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    if (const uint32 own = warp(); own >= WARPS) {
        if constexpr (BORROWS) asm volatile("setmaxnreg.dec.sync.aligned.u32 104;");
        if (own < WARPS + CREWS * CREW) load(args, a, b, (own - WARPS) / CREW);
    } else {
        if constexpr (BORROWS) asm volatile("setmaxnreg.inc.sync.aligned.u32 200;");
        consume(args, own);
    }
}
