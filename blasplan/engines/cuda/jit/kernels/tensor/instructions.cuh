// The instructions of the tensor cores.

enum { WGMMA, MMA, FMA }; // a MULTIPLY

// Two numbers of 16 bits in one register.
template <class T = Input> uint32 pair_of(float low, float high) {
    uint32 pair;
    if constexpr (same<T, float16>)
        asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

// A warp adds 16 rows of 16 terms, times 8 columns.
inline void mma(float *d, const uint32 (&w)[4], uint32 b0, uint32 b1) {
#define MMA_OF(type)                                                                               \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3},"            \
        "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                            \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                           \
        : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(b0), "r"(b1))
    if constexpr (same<Input, float16>) MMA_OF("f16");
    else MMA_OF("bf16");
}

// How wgmma is told of rows of 128 swizzled bytes. Where K runs across those, the next 64 rows or
// columns of the operand lie 64 such rows further. Adding 1 moves on by 16 bytes.
inline uint64 swizzled_at(uint32 address) {
    constexpr uint64 swizzle = 1, row = 128 / 16;
    return swizzle << 62 | 8 * row << 32 | (address & 0x3ffff) / 16 + (64 * row << 16);
}

// A copy of the sums while they are being added to would make wgmma synchronous.
template <int COUNT> void pin(float (&sums)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i]));
}

// wgmma has to name each register of its sums.
#define D8(i)                                                                                      \
    "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]),    \
        "+f"(d[i + 6]), "+f"(d[i + 7])
#define D16(i) D8(i), D8(i + 8)
#define D32(i) D16(i), D16(i + 16)
#define D64(i) D32(i), D32(i + 32)
#define D128(i) D64(i), D64(i + 64)

#define TEN(t)                                                                                     \
    ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define R16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define R32 R16 ",%16,%17,%18,%19" TEN(2) ",%30,%31"
#define R64 R32 ",%32,%33,%34,%35,%36,%37,%38,%39" TEN(4) TEN(5) ",%60,%61,%62,%63"
#define R128                                                                                       \
    R64 ",%64,%65,%66,%67,%68,%69" TEN(7) TEN(8) TEN(9) TEN(10)                                    \
        TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127"

#define WGMMA_OF(type, n, count, rest, ...)                                                        \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" R##count     \
                 "}," rest ";"                                                                     \
                 : D##count(0)                                                                     \
                 : __VA_ARGS__)
#define WGMMA_FOR(n, ...)                                                                          \
    if constexpr (N == n && same<Input, float16>) WGMMA_OF("f16", n, __VA_ARGS__);                 \
    else if constexpr (N == n) WGMMA_OF("bf16", n, __VA_ARGS__)

// Four warps add 64 rows of 16 terms in their registers, times the N columns at `b`.
template <int N> void wgmma(float (&d)[N / 2], const uint32 (&w)[4], uint64 b) {
#define HELD "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(b)
    WGMMA_FOR(32, 16, "{%16,%17,%18,%19}, %20, 1, 1, 1, 0", HELD);
    WGMMA_FOR(64, 32, "{%32,%33,%34,%35}, %36, 1, 1, 1, 0", HELD);
    WGMMA_FOR(128, 64, "{%64,%65,%66,%67}, %68, 1, 1, 1, 0", HELD);
    WGMMA_FOR(256, 128, "{%128,%129,%130,%131}, %132, 1, 1, 1, 0", HELD);
}

// Likewise with both in shared memory, where K may run across the rows of either.
template <int N, int A_ACROSS, int B_ACROSS> void wgmma(float (&d)[N / 2], uint64 a, uint64 b) {
#define NAMED "l"(a), "l"(b), "n"(A_ACROSS), "n"(B_ACROSS)
    WGMMA_FOR(64, 32, "%32, %33, 1, 1, 1, %34, %35", NAMED);
    WGMMA_FOR(128, 64, "%64, %65, 1, 1, 1, %66, %67", NAMED);
    WGMMA_FOR(256, 128, "%128, %129, 1, 1, 1, %130, %131", NAMED);
}
