// The three multiplies. The weights are the operand in registers, so a warp sums the transpose of
// its part of the tile: lane 4g + t has weight rows g and g + 8, for activation rows 2t and 2t + 1
// of every 8.

using Sums = float[TILE_M / 2];

// `add` takes one slab of the weights, and the panels of activations from `first` on. It may return
// early, but then the slab before is done with. After `wait` all of them are.
template <int KIND> struct Multiply;

// Tensor cores, a warp at a time.
template <> struct Multiply<MMA> {
    Sums sums = {};

    void add(Weights &weights, int slab, Panel *a, int first) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int step = 4 * slab + 2 * half;
            Weights::Fragment early, late;
            weights.fetch(step, 2), weights.decode(early, step), weights.decode(late, step + 1);
            const uint32 own = in_shared(a->piece(lane() % 8, 4 * half + lane() / 8));
#pragma unroll
            for (int j = 0; j < TILE_M / 8; ++j) {
                uint32 b[4];
                asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                             : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                             : "r"(own + uint32(first * sizeof(Panel) + j * 8 * 128)));
                mma(&sums[4 * j], early, b[0], b[1]), mma(&sums[4 * j], late, b[2], b[3]);
            }
        }
    }
    void wait() {}
    Sums &finished() { return sums; }
};

// Hopper's tensor cores, four warps at a time, which read the activations by themselves.
template <> struct Multiply<WGMMA> {
    Sums sums = {};

    Multiply() { pin(sums); }

    void add(Weights &weights, int slab, Panel *a, int first) {
        // Shared memory is slow to answer while wgmma reads it, so long slabs fetch one ahead.
        if (!BY_SLAB || slab == 0) weights.fetch(4 * slab, 4);
        Weights::Fragment fragments[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) weights.decode(fragments[i], 4 * slab + i);
        if (BY_SLAB) weights.fetch(4 * slab + 4, 4);
        const uint64 panel = swizzled_at(in_shared(a)) + first * sizeof(Panel) / 16;
        asm volatile("wgmma.fence.sync.aligned;");
#pragma unroll
        for (int i = 0; i < 4; ++i) wgmma<TILE_M>(sums, fragments[i], panel + 2 * i);
        asm volatile("wgmma.commit_group.sync.aligned;");
        asm volatile("wgmma.wait_group.sync.aligned 1;");
    }
    void wait() {
        asm volatile("wgmma.wait_group.sync.aligned 0;");
        pin(sums);
    }
    Sums &finished() { return wait(), sums; }
};

// Plain float32, for activations that must not be rounded. Each lane sums its own terms.
template <> struct Multiply<FMA> {
    float own[2][USED_M] = {};
    Sums sums = {};

    void add(Weights &weights, int slab, Panel *a, int first) {
#pragma unroll
        for (int eighth = 0; eighth < SLAB / 8; ++eighth) {
            const int step = 4 * slab + eighth / 2, pair = eighth % 2;
            if (pair == 0) weights.fetch(step, 1);
            const float2 w[] = {weights.rows[0].singles(step, pair),
                                weights.rows[1].singles(step, pair)};
#pragma unroll
            for (int m = 0; m < USED_M; ++m) {
                const char *piece = a[first + eighth / 4].piece(m, eighth % 4 * 2 + in_quad() / 2);
                const float2 x = reinterpret_cast<const float2 *>(piece)[in_quad() % 2];
#pragma unroll
                for (int i = 0; i < 2; ++i)
                    own[i][m] = fmaf(w[i].y, x.y, fmaf(w[i].x, x.x, own[i][m]));
            }
        }
    }
    void wait() {}
    Sums &finished() {
#pragma unroll
        for (int i = 0; i < 2 * USED_M; ++i) {
            const int row = i % 2, m = i / 2;
            float sum = own[row][m] + __shfl_xor_sync(~0u, own[row][m], 1);
            sum += __shfl_xor_sync(~0u, sum, 2);
            if (m % 8 < 2 || m % 8 / 2 == in_quad()) sums[m / 8 * 4 + 2 * row + m % 2] = sum;
        }
        return sums;
    }
};
