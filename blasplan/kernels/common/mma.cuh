// The instructions of the tensor cores. Each input type is a row of the table at the end, and any
// other type fails to compile.

#pragma once

#include "common/types.cuh"

namespace blasplan {

enum Instruction { WGMMA, MMA, FMA }; // the last is plain float32, without tensor cores

// How wgmma is told of rows of 128 or 64 swizzled bytes. In an MN-major operand, the next 64 of M
// or N lie 64 such rows further. Adding 1 moves on by 16 bytes.
template <int BYTES = 128> uint64 wgmma_descriptor(uint32 address) {
    constexpr uint64 swizzle = 128 / BYTES, row = BYTES / 16;
    return swizzle << 62 | 8 * row << 32 | (address & 0x3ffff) / 16 + (64 * row << 16);
}

// A copy of the accumulator while it is being added to would make wgmma synchronous.
template <class T, int COUNT> void pin(T (&accumulator)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        if constexpr (same<T, float>) asm volatile("" : "+f"(accumulator[i]));
        else asm volatile("" : "+r"(accumulator[i]));
    }
}

// Issue some wgmma as one group.
void wgmma_commit(auto issue) {
    asm volatile("wgmma.fence.sync.aligned;");
    issue();
    asm volatile("wgmma.commit_group.sync.aligned;");
}
// The same, and wait for the group before it.
void wgmma_group(auto issue) {
    wgmma_commit(issue);
    asm volatile("wgmma.wait_group.sync.aligned 1;");
}
// For all but the last few groups.
template <int PENDING = 0> void wgmma_wait(auto &accumulator) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING));
    pin(accumulator);
}

// Four squares of 8 rows by 16 bytes. Each lane gives the address of one row.
template <bool TRANSPOSES> void ldmatrix(uint32 (&x)[4], uint32 address) {
#define LDMATRIX(how)                                                                              \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];"         \
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                                  \
                 : "r"(address))
    if constexpr (TRANSPOSES) LDMATRIX(".trans");
    else LDMATRIX("");
}

// A warp adds 16 rows of 4 of K, times 8 columns, in float64.
inline void mma(double *d, double upper, double lower, double b) {
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6},"
        "{%0, %1, %2, %3};"
        : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
        : "d"(upper), "d"(lower), "d"(b));
#else
    for (int half = 0; half < 2; ++half)
        asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+d"(d[2 * half]), "+d"(d[2 * half + 1])
            : "d"(half ? lower : upper), "d"(b));
#endif
}

// The same for 8 of K, of which each lane has two.
inline void mma(double *d, double2 upper, double2 lower, double2 b) {
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
        : "d"(upper.x), "d"(lower.x), "d"(upper.y), "d"(lower.y), "d"(b.x), "d"(b.y));
#else
    mma(d, upper.x, lower.x, b.x), mma(d, upper.y, lower.y, b.y);
#endif
}

// The same for 4 of K, of which each lane has the parts of one complex number.
inline void mma(double *re, double *im, double2 upper, double2 lower, double2 b) {
    mma(re, double2{upper.x, negated(upper.y)}, double2{lower.x, negated(lower.y)}, b);
    mma(im, double2{upper.y, upper.x}, double2{lower.y, lower.x}, b);
}

// wgmma has to name each register of its accumulator.
#define D4(i) SUM(d[i]), SUM(d[i + 1]), SUM(d[i + 2]), SUM(d[i + 3])
#define D8(i) D4(i), D4(i + 4)
#define D16(i) D8(i), D8(i + 8)
#define D24(i) D16(i), D8(i + 16)
#define D32(i) D16(i), D16(i + 16)
#define D48(i) D32(i), D16(i + 32)
#define D64(i) D32(i), D32(i + 32)
#define D80(i) D64(i), D16(i + 64)
#define D96(i) D64(i), D32(i + 64)
#define D112(i) D96(i), D16(i + 96)
#define D128(i) D64(i), D64(i + 64)

#define TEN(t)                                                                                     \
    ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define R16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define R32 R16 ",%16,%17,%18,%19" TEN(2) ",%30,%31"
#define R24 R16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define R48 R24 ",%24,%25,%26,%27,%28,%29" TEN(3) ",%40,%41,%42,%43,%44,%45,%46,%47"
#define R64 R48 ",%48,%49" TEN(5) ",%60,%61,%62,%63"
#define R80 R64 ",%64,%65,%66,%67,%68,%69" TEN(7)
#define R96 R80 TEN(8) ",%90,%91,%92,%93,%94,%95"
#define R112 R96 ",%96,%97,%98,%99" TEN(10) ",%110,%111"
#define R128 R112 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define WGMMA_FOR(n, count, types, operands, ...)                                                  \
    if constexpr (N == n)                                                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" R##count "}," operands ";"      \
                 : D##count(0)                                                                     \
                 : __VA_ARGS__)
#define IN_REGISTERS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
#define A_IN_REGISTERS IN_REGISTERS, "l"(b), "n"(int(ADDS))
#define IN_SHARED "l"(a), "l"(b), "n"(int(ADDS)), "n"(int(A_MN_MAJOR)), "n"(int(B_MN_MAJOR))

// Each instruction takes 32 bytes of K. `mma` adds a warp's 16 rows times 8 columns. `wgmma` adds a
// warpgroup's 64 rows times N columns, with `a` in registers or in shared memory. Unless it ADDS,
// it overwrites the accumulator.
template <class A, class B = A> struct TensorCore;

#define TENSOR_CORE(Input, k, types)                                                               \
    template <> struct TensorCore<Input> {                                                         \
        static void mma(float *d, const uint32 (&a)[4], uint32 b0, uint32 b1) {                    \
            asm("mma.sync.aligned.m16n8" k ".row.col.f32" types ".f32 {%0, %1, %2, %3},"           \
                "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                    \
                : D4(0)                                                                            \
                : IN_REGISTERS, "r"(b0), "r"(b1));                                                 \
        }                                                                                          \
        template <int N, bool ADDS = true>                                                         \
        static void wgmma(float (&d)[N / 2], const uint32 (&a)[4], uint64 b) {                     \
            WGMMA_FOR(32, 16, k ".f32" types, "{%16,%17,%18,%19}, %20, %21, 1, 1, 0",              \
                      A_IN_REGISTERS);                                                             \
            WGMMA_FOR(48, 24, k ".f32" types, "{%24,%25,%26,%27}, %28, %29, 1, 1, 0",              \
                      A_IN_REGISTERS);                                                             \
            WGMMA_FOR(64, 32, k ".f32" types, "{%32,%33,%34,%35}, %36, %37, 1, 1, 0",              \
                      A_IN_REGISTERS);                                                             \
            WGMMA_FOR(96, 48, k ".f32" types, "{%48,%49,%50,%51}, %52, %53, 1, 1, 0",              \
                      A_IN_REGISTERS);                                                             \
            WGMMA_FOR(128, 64, k ".f32" types, "{%64,%65,%66,%67}, %68, %69, 1, 1, 0",             \
                      A_IN_REGISTERS);                                                             \
            WGMMA_FOR(160, 80, k ".f32" types, "{%80,%81,%82,%83}, %84, %85, 1, 1, 0",             \
                      A_IN_REGISTERS);                                                             \
            WGMMA_FOR(192, 96, k ".f32" types, "{%96,%97,%98,%99}, %100, %101, 1, 1, 0",           \
                      A_IN_REGISTERS);                                                             \
            WGMMA_FOR(224, 112, k ".f32" types, "{%112,%113,%114,%115}, %116, %117, 1, 1, 0",      \
                      A_IN_REGISTERS);                                                             \
            WGMMA_FOR(256, 128, k ".f32" types, "{%128,%129,%130,%131}, %132, %133, 1, 1, 0",      \
                      A_IN_REGISTERS);                                                             \
        }                                                                                          \
        template <int N, bool A_MN_MAJOR, bool B_MN_MAJOR, bool ADDS = true>                       \
        static void wgmma(float (&d)[N / 2], uint64 a, uint64 b) {                                 \
            WGMMA_FOR(64, 32, k ".f32" types, "%32, %33, %34, 1, 1, %35, %36", IN_SHARED);         \
            WGMMA_FOR(128, 64, k ".f32" types, "%64, %65, %66, 1, 1, %67, %68", IN_SHARED);        \
            WGMMA_FOR(192, 96, k ".f32" types, "%96, %97, %98, 1, 1, %99, %100", IN_SHARED);       \
            WGMMA_FOR(256, 128, k ".f32" types, "%128, %129, %130, 1, 1, %131, %132", IN_SHARED);  \
        }                                                                                          \
    }

#define SUM "+f"
TENSOR_CORE(float16, "k16", ".f16.f16");
TENSOR_CORE(bfloat16, "k16", ".bf16.bf16");
#undef SUM

// Operands of 8 bits are K-major, and their sums are the bits of a float32 or of an int32.
#define NARROW_CORE(A, B, sum, types, signs)                                                       \
    template <> struct TensorCore<A, B> {                                                          \
        static void mma(uint32 *d, const uint32 (&a)[4], uint32 b0, uint32 b1) {                   \
            asm("mma.sync.aligned.m16n8k32.row.col" sum types sum " {%0, %1, %2, %3},"             \
                "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                    \
                : D4(0)                                                                            \
                : IN_REGISTERS, "r"(b0), "r"(b1));                                                 \
        }                                                                                          \
        template <int N, bool ADDS> static void wgmma(uint32 (&d)[N / 2], uint64 a, uint64 b) {    \
            WGMMA_FOR(64, 32, "k32" sum types, "%32, %33, %34" signs, K_MAJOR);                    \
            WGMMA_FOR(128, 64, "k32" sum types, "%64, %65, %66" signs, K_MAJOR);                   \
        }                                                                                          \
    }

#define SUM "+r"
#define K_MAJOR "l"(a), "l"(b), "n"(int(ADDS))
NARROW_CORE(float8_e4m3fn, float8_e4m3fn, ".f32", ".e4m3.e4m3", ", 1, 1");
NARROW_CORE(float8_e4m3fn, float8_e5m2, ".f32", ".e4m3.e5m2", ", 1, 1");
NARROW_CORE(float8_e5m2, float8_e4m3fn, ".f32", ".e5m2.e4m3", ", 1, 1");
NARROW_CORE(float8_e5m2, float8_e5m2, ".f32", ".e5m2.e5m2", ", 1, 1");
NARROW_CORE(int8, int8, ".s32", ".s8.s8", "");
#undef SUM

} // namespace blasplan
