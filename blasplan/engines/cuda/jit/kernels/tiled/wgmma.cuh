// The wgmma instruction, which has to name each register of its sums.

// How it is told of rows of 128 swizzled bytes in shared memory. Adding 1 moves on by 16 bytes.
inline uint64 swizzled_at(uint32 address) {
    constexpr uint64 swizzle = 1, eight_rows = 8 * 128 / 16;
    return swizzle << 62 | eight_rows << 32 | (address & 0x3ffff) / 16 + (1 << 16);
}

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
    R64 ",%64,%65,%66,%67,%68,%69" TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)                            \
        ",%120,%121,%122,%123,%124,%125,%126,%127"

#define WGMMA_OF(type, m, count, rest)                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #m "k16.f32." type "." type                   \
                 " {" R##count "}," rest ", 1, 1, 1, 0;"                                           \
                 : D##count(0) : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(b))
#define WGMMA_FOR(m, count, rest)                                                                  \
    if constexpr (M == m && same<Input, float16>) WGMMA_OF("f16", m, count, rest);                 \
    else if constexpr (M == m) WGMMA_OF("bf16", m, count, rest)

// Add 64 rows of weights in registers, times 16 terms of the M rows of activations at `b`.
template <int M> void wgmma(float (&d)[M / 2], const uint32 (&w)[4], uint64 b) {
    WGMMA_FOR(32, 16, "{%16,%17,%18,%19}, %20");
    WGMMA_FOR(64, 32, "{%32,%33,%34,%35}, %36");
    WGMMA_FOR(128, 64, "{%64,%65,%66,%67}, %68");
    WGMMA_FOR(256, 128, "{%128,%129,%130,%131}, %132");
}
