// A product of 16-bit operands on tensor cores. Loader warps bring stages of K to shared memory.
// The others multiply those, and finish each tile. Extents are arguments.

// Warps with so many sums need some of the loaders' registers.
constexpr bool BORROWS = TILE_M * TILE_N > 128 * 128;

inline void load(const Args &args, const TensorMap &a_map, const TensorMap &b_map) {
    if constexpr (A_METHOD == MAPPED) asm volatile("prefetch.tensormap [%0];" ::"l"(&a_map));
    if constexpr (B_METHOD == MAPPED) asm volatile("prefetch.tensormap [%0];" ::"l"(&b_map));
    wait_for_turn();
    Turn<STAGES> turn;
    each_tile(args, [&](const Work &work) {
        const Loader<A, A_INDEX, 0, A_METHOD, A_ACROSS> a(args, a_map, work);
        const Loader<B, B_INDEX, 1, B_METHOD, B_ACROSS> b(args, b_map, work);
#pragma unroll 1
        for (uint32 number = work.first; number < work.last; ++number, turn.advance()) {
            const uint32 term = work.start + number * DEPTH;
            Barrier &full = shared().ring.when_empty(turn);
            Stage &stage = shared().stages[turn.slot];
            b.start(stage.b, stage.of(1), term, full), a.start(stage.a, stage.of(0), term, full);
            if (uses(COPIED) || uses(SHIFTED) || (COPIES && work.end - term < DEPTH))
                full.expect_copies();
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
        const Shifter<PanelsOfA, A_METHOD> a({args, work}, warp);
        const Shifter<PanelsOfB, B_METHOD> b({args, work}, warp);
        const uint32 count = work.last - work.first;
        Barrier *running = ring.empty; // a stage is given back once the next has started
#pragma unroll 1
        for (uint32 number = 0; number < count; ++number, turn.advance()) {
            Barrier &empty = ring.when_full(turn);
            Stage &stage = shared().stages[turn.slot];
            if constexpr (uses(SHIFTED)) {
                a.shift(stage.a, stage.of(0), warp), b.shift(stage.b, stage.of(1), warp);
                if constexpr (MULTIPLY == WGMMA)
                    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
                sync_consumers();
            }
            multiply.add(stage, warp);
            if constexpr (multiply.IS_LATE) running->arrive(number), running = &empty;
            else empty.arrive();
        }
        multiply.wait();
        if constexpr (multiply.IS_LATE) running->arrive(count);
        if constexpr (CLUSTERED)
            if (!add_parts(multiply.sums, warp)) return;
        const Work &own = STACKED ? work.of_matrix(warp / 4, args) : work;
        const uint32 top = 16 * warp % TILE_ROWS;
        if constexpr (IS_LIGHT) drain_results(multiply.sums, args, own, top, shared().bands[warp]);
        else drain_sums(multiply.sums, args, own, top, shared().bands[warp], peak);
    });
    if constexpr (CLUSTERED) sync_cluster<false>();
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
        if (own < WARPS + CREW) load(args, a, b);
    } else {
        if constexpr (BORROWS) asm volatile("setmaxnreg.inc.sync.aligned.u32 200;");
        consume(args, own);
    }
}
