// Element types under their NumPy names, and conversions between them. No header is included:
// that keeps compiling quick, and needs no toolkit.

#pragma once

namespace blasplan {

using int8 = signed char;
using uint8 = unsigned char;
using int16 = short;
using uint16 = unsigned short;
using int32 = int;
using uint32 = unsigned;
using int64 = long long;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;

template <class R> struct Complex {
    R re, im;
    Complex() = default;
    Complex(R re, R im = 0) : re(re), im(im) {}
    friend Complex operator+(Complex x, Complex y) { return {x.re + y.re, x.im + y.im}; }
    friend Complex operator*(Complex x, Complex y) {
        return {x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re};
    }
    Complex operator-() const { return {-re, -im}; }
    bool operator==(Complex y) const { return re == y.re && im == y.im; }
};
using complex64 = Complex<float>;
using complex128 = Complex<double>;

template <class W> void multiply_add(W &sum, W x, W y) { sum += x * y; }
template <class R> void multiply_add(Complex<R> &sum, Complex<R> x, Complex<R> y) {
    sum.re = fma(x.re, y.re, fma(-x.im, y.im, sum.re));
    sum.im = fma(x.re, y.im, fma(x.im, y.re, sum.im));
}

struct float16 { uint16 code; };
struct bfloat16 { uint16 code; };
struct float8_e4m3fn { uint8 code; };
struct float8_e5m2 { uint8 code; };
struct float8_e8m0fnu { uint8 code; };
struct float4_e2m1fn { uint8 code; };
struct int4 { uint8 code; }; // the value plus 8; it hides CUDA's vector of that name

template <class T, class U> constexpr bool same = false;
template <class T> constexpr bool same<T, T> = true;
template <class T> constexpr bool is_complex = same<T, complex64> || same<T, complex128>;
template <class T>
constexpr int bits_of = same<T, float4_e2m1fn> || same<T, int4> ? 4 : 8 * sizeof(T);

template <bool, class T, class U> struct Choice {
    using Type = T;
};
template <class T, class U> struct Choice<false, T, U> {
    using Type = U;
};
template <bool FIRST, class T, class U> using Either = typename Choice<FIRST, T, U>::Type;

// The type of a number's real part.
template <class T>
using PartOf = Either<same<T, complex64>, float, Either<same<T, complex128>, double, T>>;

template <int SIZE>
using Unsigned =
    Either<SIZE == 1, uint8, Either<SIZE == 2, uint16, Either<SIZE == 4, uint32, uint64>>>;

// The bits of a float32 or a float64, and back.
template <class R> using Word = Either<same<R, double>, uint64, uint32>;
inline uint32 word_of(float x) { return __float_as_uint(x); }
inline uint64 word_of(double x) { return __double_as_longlong(x); }
inline float from_word(uint32 word) { return __uint_as_float(word); }
inline double from_word(uint64 word) { return __longlong_as_double(word); }
template <class R> constexpr Word<R> INFINITE = same<R, double> ? 0x7ffull << 52 : 0xffu << 23;
constexpr float LEAST_NORMAL = 0x1p-126f, MOST_FINITE = 0x1.fffffep127f;

// A minus sign on a float64 would take a turn of the unit that its tensor cores share.
inline float negated(float x) { return -x; }
inline double negated(double x) {
    asm("xor.b64 %0, %0, 0x8000000000000000;" : "+d"(x));
    return x;
}

inline float not_a_number() { return __uint_as_float(0x7fc00000); }
constexpr float power_of_two(int n) { return n == 0 ? 1.f : 2 * power_of_two(n - 1); }

// A small float with E exponent and M mantissa bits is a float32 with its exponent rebiased.
template <int E, int M> float decode(uint32 code) {
    constexpr float rebias = power_of_two(128 - (1 << (E - 1)));
    uint32 magnitude = (code & ((1 << (E + M)) - 1)) << (23 - M);
    return __uint_as_float(code >> (E + M) << 31 | magnitude) * rebias;
}

// Adding and taking away a large power of two rounds to nearest even. `x` must be in range.
template <int E, int M> uint8 encode(float x) {
    constexpr int bias = (1 << (E - 1)) - 1;
    constexpr float rebias = 1 / power_of_two(127 - bias);
    uint32 exponent = max(__float_as_uint(x) & 0x7f800000u, uint32(128 - bias) << 23);
    float large = __uint_as_float(exponent + ((23 - M) << 23));
    float rounded = __fadd_rn(__fadd_rn(fabsf(x), large), -large);
    return __float_as_uint(x) >> 31 << (E + M) | __float_as_uint(rounded * rebias) >> (23 - M);
}

// Adding this to a small float rounds it to a whole number, which the sum's low bits then hold.
constexpr float WHOLE = 0x1.8p23f;

template <class T> T widen(T x) { return x; }
inline float widen(float16 x) {
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.code));
    return y;
}
inline float widen(bfloat16 x) { return __uint_as_float(uint32(x.code) << 16); }
inline float widen(float8_e5m2 x) { return widen(float16{uint16(x.code << 8)}); }
inline float widen(float8_e4m3fn x) {
    return (x.code & 0x7f) == 0x7f ? not_a_number() : decode<4, 3>(x.code);
}
inline float widen(float8_e8m0fnu x) {
    return x.code == 255 ? not_a_number() : __uint_as_float(x.code ? x.code << 23 : 1 << 22);
}
inline float widen(float4_e2m1fn x) { return decode<2, 1>(x.code); }
inline float widen(int4 x) {
    return __uint_as_float(__float_as_uint(WHOLE) | x.code) - (WHOLE + 8);
}

template <class To, class From> To convert(From x) {
    if constexpr (same<To, From>) {
        return x;
    } else if constexpr (is_complex<To> && is_complex<From>) {
        return To(x.re, x.im);
    } else if constexpr (is_complex<From>) {
        return convert<To>(x.re);
    } else if constexpr (same<To, float16>) {
        float16 y;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.code) : "f"(float(x)));
        return y;
    } else if constexpr (same<To, bfloat16>) {
        bfloat16 y;
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.code) : "f"(float(x)));
#else
        uint32 word = __float_as_uint(x);
        y.code = x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
        return y;
    } else if constexpr (same<To, float8_e4m3fn> || same<To, float8_e5m2>) {
#if __CUDA_ARCH__ >= 890
        uint16 pair;
        if constexpr (same<To, float8_e4m3fn>)
            asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(float(x)));
        else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(float(x)));
        return To{uint8(pair)};
#else
        return To{x != x ? uint8(0x7f) : same<To, float8_e5m2> ? encode<5, 2>(x) : encode<4, 3>(x)};
#endif
    } else if constexpr (same<To, float8_e8m0fnu>) {
        return To{uint8(__float_as_uint(x) >> 23)};
    } else if constexpr (same<To, float4_e2m1fn>) {
        // The codes of 0, 0.5, 1, 1.5, 2, 3, 4 and 6 lie on the lowest of four lines.
        float size = fabsf(x), low = fminf(fmaf(size, 2, WHOLE), size + (WHOLE + 2));
        float code = fminf(low, fminf(fmaf(size, 0.5f, WHOLE + 4), WHOLE + 7));
        return To{uint8(__float_as_uint(code) & 7 | __float_as_uint(x) >> 28 & 8)};
    } else if constexpr (same<To, int4>) {
        return To{uint8(__float_as_uint(x + (WHOLE + 8)) & 15)};
    } else if constexpr (same<To, int8> && same<From, float>) {
        return To(__float_as_uint(x + WHOLE));
    } else {
        return To(x);
    }
}

// Saturate, but keep NaN.
template <class W> W clamp(W x, W low, W high) {
#if __CUDA_ARCH__ >= 800
    if constexpr (same<W, float>) {
        asm("max.NaN.f32 %0, %0, %1; min.NaN.f32 %0, %0, %2;" : "+f"(x) : "f"(low), "f"(high));
        return x;
    }
#endif
    return x < low ? low : x > high ? high : x;
}

// Rounding errors build up in a long float32 sum, and on tensor cores, which truncate, all in one
// direction. So after this much of K a partial sum is promoted: added to a total, and begun anew.
constexpr int PROMOTED_K = 4096; // where the total is in local memory
constexpr int KAHAN_K = 256;     // where it is in registers

// A step of Kahan's summation: what rounding leaves out of the total stays in the partial sum.
template <class W> void promote(W &total, W &partial) {
    if constexpr (is_complex<W>) {
        promote(total.re, partial.re), promote(total.im, partial.im);
    } else {
        const W sum = total + partial;
        partial = sum - sum == 0 ? partial - (sum - total) : 0; // an infinity has no remainder
        total = sum;
    }
}

// A loop whose counter is a constant in its body.
template <int I> struct Int {
    constexpr operator int() const { return I; }
};
template <int COUNT, int I = 0> void unrolled(auto body) {
    if constexpr (I < COUNT) body(Int<I>()), unrolled<COUNT, I + 1>(body);
}

// A loop that is in the code either once, or once for each turn.
template <int COUNT, bool IS_UNROLLED> void repeat(auto body) {
    if constexpr (IS_UNROLLED || COUNT == 1) {
        unrolled<COUNT>(body);
    } else {
#pragma unroll 1
        for (int i = 0; i < COUNT; ++i) body(i);
    }
}

// A table of constants. An array inside a template argument would be read from memory instead.
template <class T, T... VALUES> struct Table {
    static constexpr T at[] = {VALUES...};
};

} // namespace blasplan
