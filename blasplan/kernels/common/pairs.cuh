// Arithmetic on two 16-bit floats in one register.

#pragma once

#include "common/types.cuh"

namespace blasplan {

template <class T> struct Pair;

#define PAIR(T, name, digits, bias)                                                                \
    template <> struct Pair<T> {                                                                   \
        static constexpr int DIGITS = digits, BIAS = bias;                                         \
        static uint32 of(float low, float high) {                                                  \
            uint32 pair;                                                                           \
            asm("cvt.rn." name ".f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));             \
            return pair;                                                                           \
        }                                                                                          \
        static uint32 fma(uint32 x, uint32 y, uint32 z) {                                          \
            asm("fma.rn." name " %0, %1, %2, %3;" : "=r"(x) : "r"(x), "r"(y), "r"(z));             \
            return x;                                                                              \
        }                                                                                          \
        static uint32 saturated(float low, float high) {                                           \
            uint32 pair;                                                                           \
            asm("cvt.rn.satfinite." name ".f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));   \
            return pair;                                                                           \
        }                                                                                          \
        static uint32 larger_in_size(uint32 x, uint32 y) { /* with any sign; NaN is left out */    \
            asm("max.xorsign.abs." name " %0, %1, %2;" : "=r"(x) : "r"(x), "r"(y));                \
            return x;                                                                              \
        }                                                                                          \
        static uint32 multiply(uint32 x, uint32 y) { return fma(x, y, 0x80008000); }               \
    }

PAIR(float16, "f16x2", 10, 15);
PAIR(bfloat16, "bf16x2", 7, 127);

// A code in the low bits of this number's mantissa counts in ones.
template <class T> constexpr float MAGIC = 1 << Pair<T>::DIGITS;

// Twice a number that T holds exactly.
template <class T> constexpr uint32 constant_pair(float x) {
    if (x == 0) return 0;
    constexpr int digits = Pair<T>::DIGITS;
    int exponent = Pair<T>::BIAS;
    float size = x < 0 ? -x : x;
    for (; size >= 2; size /= 2) ++exponent;
    for (; size < 1; size *= 2) --exponent;
    return 0x10001u * ((x < 0) << 15 | exponent << digits | int((size - 1) * (1 << digits)));
}

// Twice one half of a pair.
template <int HALF> uint32 twice(uint32 pair) {
    asm("{ .reg .b16 h<2>; mov.b32 {h0, h1}, %1; mov.b32 %0, {h%2, h%2}; }"
        : "=r"(pair)
        : "r"(pair), "n"(HALF));
    return pair;
}

// An instruction has room for one immediate. Unless this hides one of two constants from the
// compiler, it is moved to a register anew for every use.
inline uint32 in_register(uint32 constant) { return constant + blockIdx.z; }

} // namespace blasplan
