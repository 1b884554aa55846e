// A batch of products of middling matrices. A team of warps takes one tile, which is mostly a whole
// result. A multiprocessor has many teams at once, so some load while the others multiply.

union alignas(16) Room {
    Stage stages[STAGES];
    Staged staged;
};
static_assert(sizeof(Room[TEAMS]) <= SHARED_BYTES, "Medium counts less than there is");

extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENTS)
    blasplan_medium(const __grid_constant__ Args args) {
    extern __shared__ __align__(16) char memory[];
    const uint32 team = TEAMS > 1 ? warp() : 0;
    Room &room = reinterpret_cast<Room *>(memory)[team];
    const Index tile = Index(blockIdx.x) * TEAMS + team;
    Place corner;
    unravel<0>(args, tile, corner);
    corner.index[0] *= STEP_M, corner.index[1] *= STEP_N;
    const PanelOfA a(args, corner);
    const PanelOfB b(args, corner);
    // Blocks that start early crowd where there happens to be room, which long ones pay for.
    wait_for_turn<STAGES == 1>();
    if (tile >= Index(args.count)) return;

    const uint32 terms = args.terms;
    const auto load = [&](uint32 number) {
        Stage &stage = room.stages[number % STAGES];
        if (const uint32 term = number * DEPTH; STAGES == 1 || term < terms)
            a.load(stage.a, term), b.load(stage.b, term);
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    constexpr int AHEAD = STAGES > 1 ? STAGES - 1 : 1;
#pragma unroll 1
    for (uint32 number = 0; number < AHEAD; ++number) load(number);
    Sums sums{a, b};
#pragma unroll 1
    for (uint32 number = 0; STAGES > 1 ? number * DEPTH < terms : !number; ++number) {
        asm volatile("cp.async.wait_group %0;" ::"n"(AHEAD - 1) : "memory");
        sync_team();
        if constexpr (STAGES > 1) load(number + AHEAD);
        sums.add(room.stages[number % STAGES], terms - number * DEPTH);
    }
    sync_team();
    stage_sums(room.staged, sums);
    sync_team();
    drain(room.staged, args, corner, a.lines, b.lines);
}
