// The two multiplies. Lane 4g + t of a warp sums rows g and g + 8 of the warp's 16, for columns 2t
// and 2t + 1 of every 8. Each sum takes its terms 16 at a time, in the order of K.

using Sums = float[TILE_N / 2];

// `add` may return early, but then the stage before is done with. After `wait` all of them are.
template <int KIND> struct Multiply;

template <> struct Multiply<WGMMA> {
    static constexpr bool IS_LATE = true;
    Sums sums = {};

    Multiply() { pin(sums); }

    void add(Stage &stage, uint32 warp) {
        if constexpr (COPIES && !uses(SHIFTED))
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        const uint64 a = swizzled_at(in_shared(&stage.a[warp / 4])),
                     b = swizzled_at(in_shared(stage.b));
        asm volatile("wgmma.fence.sync.aligned;");
#pragma unroll
        for (int i = 0; i < 4; ++i)
            wgmma<TILE_N, A_ACROSS, B_ACROSS>(sums, a + i * (A_ACROSS ? 128 : 2),
                                              b + i * (B_ACROSS ? 128 : 2));
        asm volatile("wgmma.commit_group.sync.aligned;");
        asm volatile("wgmma.wait_group.sync.aligned 1;");
    }
    void wait() {
        asm volatile("wgmma.wait_group.sync.aligned 0;");
        pin(sums);
    }
};

template <> struct Multiply<MMA> {
    static constexpr bool IS_LATE = false;
    Sums sums = {};

    // Four squares of 8 lines by 8 terms. Each eight lanes say which one, counted in eights.
    template <bool ACROSS> static void fetch(uint32 (&x)[4], Panel &panel, int line, int term) {
        const uint32 row = 8 * (ACROSS ? term : line) + lane() % 8;
        const uint32 own = in_shared(panel.piece(row, ACROSS ? line : term));
#define FETCH(how)                                                                                 \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];"         \
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                                  \
                 : "r"(own))
        if constexpr (ACROSS) FETCH(".trans");
        else FETCH("");
    }

    void add(Stage &stage, uint32 warp) {
        const int odd = lane() / 8 % 2, high = lane() / 16;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            uint32 a[4], b[4];
            fetch<A_ACROSS>(a, stage.a[warp / 4], warp % 4 * 2 + odd, 2 * i + high);
#pragma unroll
            for (int j = 0; j < TILE_N / 16; ++j) {
                fetch<B_ACROSS>(b, stage.b[j / 4], j % 4 * 2 + high, 2 * i + odd);
                mma(&sums[8 * j], a, b[0], b[1]), mma(&sums[8 * j + 4], a, b[2], b[3]);
            }
        }
        // A barrier does not order these loads before the copy engine's next stores.
        if constexpr (uses(MAPPED)) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    void wait() {}
};
