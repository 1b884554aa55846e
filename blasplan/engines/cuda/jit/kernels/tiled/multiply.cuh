// The three multiplies. The weights are the operand in registers, so a warp sums the transpose of
// its part of the tile: lane 4g + t has weight rows g and g + 8, for activation rows 2t and 2t + 1
// of every 8.

using Sums = float[PER_WARP][TILE_M / 2];
using Fragment = uint32[4];

inline void decode(Fragment &weights, uint32 slot, int sixteen, int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
        weights[i] = WeightRow(slot, 2 * sixteen + i % 2).pair(step, i / 2);
}

// `add` takes one slab. It may return early, but then the slab before is done with.
template <int KIND> struct Multiply;

// Tensor cores, a warp at a time.
template <> struct Multiply<MMA> {
    Sums sums = {};

    static void mma(float *d, const Fragment &w, uint32 b0, uint32 b1) {
#define MMA_OF(type)                                                                               \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3},"            \
        "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                            \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                           \
        : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(b0), "r"(b1))
        if constexpr (same<Input, float16>) MMA_OF("f16");
        else MMA_OF("bf16");
    }

    void add(uint32 slot, int slab, Panel *a, int first) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            Fragment weights[PER_WARP][2];
#pragma unroll
            for (int i = 0; i < 2 * PER_WARP; ++i)
                decode(weights[i / 2][i % 2], slot, i / 2, 4 * slab + 2 * half + i % 2);
#pragma unroll
            for (int j = 0; j < TILE_M / 8; ++j) {
                const char *own = a[first].piece(threadIdx.x % 8, 4 * half + threadIdx.x % 32 / 8) + j * 8 * 128;
                uint32 b[4];
                asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                             : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(in_shared(own)));
#pragma unroll
                for (int i = 0; i < 2 * PER_WARP; ++i)
                    mma(&sums[i / 2][4 * j], weights[i / 2][i % 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
            }
        }
    }
    void wait() {}
    Sums &finished() { return sums; }
};

// Hopper's tensor cores, four warps at a time, which read the activations by themselves.
template <int M> void wgmma(float (&d)[M / 2], const Fragment &w, uint64 b) {
#define D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define D8(i) D4(i), D4(i + 4)
#define D16(i) D8(i), D8(i + 8)
#define D32(i) D16(i), D16(i + 16)
#define D64(i) D32(i), D32(i + 32)
#define D128(i) D64(i), D64(i + 64)
#define TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define R4 "%0,%1,%2,%3"
#define R8 R4 ",%4,%5,%6,%7"
#define R16 R8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define R32 R16 ",%16,%17,%18,%19" TEN(2) ",%30,%31"
#define R64 R32 ",%32,%33,%34,%35,%36,%37,%38,%39" TEN(4) TEN(5) ",%60,%61,%62,%63"
#define R128 R64 ",%64,%65,%66,%67,%68,%69" TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127"
#define WGMMA_OF(type, m, count, rest)                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #m "k16.f32." type "." type " {" R##count "}," \
                 rest ", 1, 1, 1, 0;"                                                              \
                 : D##count(0) : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(b))
#define WGMMA_FOR(m, count, rest)                                                                  \
    if constexpr (M == m && same<Input, float16>) WGMMA_OF("f16", m, count, rest);                 \
    else if constexpr (M == m) WGMMA_OF("bf16", m, count, rest)
    WGMMA_FOR(8, 4, "{%4,%5,%6,%7}, %8");
    WGMMA_FOR(16, 8, "{%8,%9,%10,%11}, %12");
    WGMMA_FOR(32, 16, "{%16,%17,%18,%19}, %20");
    WGMMA_FOR(64, 32, "{%32,%33,%34,%35}, %36");
    WGMMA_FOR(128, 64, "{%64,%65,%66,%67}, %68");
    WGMMA_FOR(256, 128, "{%128,%129,%130,%131}, %132");
}

template <> struct Multiply<WGMMA> {
    Sums sums = {};

    // A copy of the sums while they are being added to would make wgmma synchronous.
    void pin() {
#pragma unroll
        for (int i = 0; i < PER_WARP * TILE_M / 2; ++i) asm volatile("" : "+f"(sums[i % PER_WARP][i / PER_WARP]));
    }
    Multiply() { pin(); }

    void add(uint32 slot, int slab, Panel *a, int first) {
        Fragment weights[4][PER_WARP];
#pragma unroll
        for (int i = 0; i < 4 * PER_WARP; ++i) {
            Fragment &w = weights[i / PER_WARP][i % PER_WARP];
            decode(w, slot, i % PER_WARP, 4 * slab + i / PER_WARP);
            asm volatile("" : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]));  // before the fence
        }
        // Swizzled in 128 bytes, with 1024 bytes from each eight rows to the next.
        const uint32 panel = (in_shared(a) & 0x3ffff) / 16 + (1 << 16) + first * sizeof(Panel) / 16;
        asm volatile("wgmma.fence.sync.aligned;");
#pragma unroll
        for (int i = 0; i < 4 * PER_WARP; ++i)
            wgmma<TILE_M>(sums[i % PER_WARP], weights[i / PER_WARP][i % PER_WARP], 1ull << 62 | 64ull << 32 | panel + i / PER_WARP * 2);
        asm volatile("wgmma.commit_group.sync.aligned;");
        asm volatile("wgmma.wait_group.sync.aligned 1;");
    }
    void wait() { asm volatile("wgmma.wait_group.sync.aligned 0;"); pin(); }
    Sums &finished() { return wait(), sums; }
};

// Plain float32, for activations that must not be rounded. Each lane sums its own terms.
template <> struct Multiply<FMA> {
    float own[2 * PER_WARP][USED_M] = {};
    Sums sums = {};

    void add(uint32 slot, int slab, Panel *a, int first) {
#pragma unroll
        for (int eighth = 0; eighth < SLAB / 8; ++eighth) {
            float2 weights[2 * PER_WARP];
#pragma unroll
            for (int i = 0; i < 2 * PER_WARP; ++i)
                weights[i] = WeightRow(slot, i).singles(4 * slab + eighth / 2, eighth % 2);
#pragma unroll
            for (int m = 0; m < USED_M; ++m) {
                const char *piece = a[first + eighth / 4].piece(m, eighth % 4 * 2 + in_quad() / 2);
                const float2 x = reinterpret_cast<const float2 *>(piece)[in_quad() % 2];
#pragma unroll
                for (int i = 0; i < 2 * PER_WARP; ++i)
                    own[i][m] = fmaf(weights[i].y, x.y, fmaf(weights[i].x, x.x, own[i][m]));
            }
        }
    }
    void wait() {}
    Sums &finished() {
#pragma unroll
        for (int i = 0; i < 2 * PER_WARP; ++i) {
#pragma unroll
            for (int m = 0; m < USED_M; ++m) {
                float sum = own[i][m] + __shfl_xor_sync(~0u, own[i][m], 1);
                sum += __shfl_xor_sync(~0u, sum, 2);
                if (m % 8 < 2 || m % 8 / 2 == in_quad()) sums[i / 2][m / 8 * 4 + i % 2 * 2 + m % 2] = sum;
            }
        }
        return sums;
    }
};
