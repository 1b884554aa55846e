// The operations of an epilogue that take more than one line. steps/operations.py lists them all.

#pragma once

#include "common/types.cuh"

namespace blasplan {

inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
inline double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// The normal distribution. With t = 1 / (1 + |x| / 2.5), the logarithm of its tail over t is
// -x^2 / 2 plus a smooth function of t, to which this polynomial was fitted. It is within 2e-7, in
// a third of erfc's instructions, which would take longer than the memory does.
inline float normal_cdf(float x) {
    constexpr float terms[] = {0.191789046f, -0.981622875f, 1.96060658f,
                               -1.76478779f, 0.551097155f,  -0.185098484f,
                               0.373003125f, 0.996978998f,  -1.83511281f};
    const float t = __fdividef(1, fmaf(fabsf(x), 0.4f, 1));
    float sum = terms[0];
#pragma unroll
    for (int i = 1; i < 9; ++i) sum = fmaf(sum, t, terms[i]);
    const float tail = t * __expf(fmaf(x, x / -2, sum));
    return x < 0 ? tail : 1 - tail;
}
inline double normal_cdf(double x) { return erfc(x * -0.7071067811865476) / 2; }

// Multiplying by a complex 1 would turn an infinite part into NaN.
template <class W> W times(W x, W factor) {
    return is_complex<W> && factor == W(1) ? x : x * factor;
}

// The least and the largest magnitude that a product of some factors can have.
struct Bounds {
    float low = 1, high = 1;

    // Gives whether the product is still sure to be a normal number.
    template <int V> bool take(const float (&factors)[V]) {
        float least = fabsf(factors[0]), most = least;
#pragma unroll
        for (int j = 1; j < V; ++j)
            least = fminf(least, fabsf(factors[j])), most = fmaxf(most, fabsf(factors[j]));
        return (low *= least) >= LEAST_NORMAL & (high *= most) <= MOST_FINITE;
    }
};

// One factor may take a value out of float32's range where the next would bring it back. That is
// rare, so only then is the product formed in float64.
template <class W, int V> void scale(W (&y)[V], const W (&x)[V], const auto &...factors) {
    if constexpr (same<W, float> && sizeof...(factors) > 1) {
        Bounds bounds;
        bool fits = true;
        ((fits &= bounds.take(factors)), ...);
        if (fits) {
#pragma unroll
            for (int j = 0; j < V; ++j) y[j] = x[j] * (... * factors[j]);
        } else {
#pragma unroll
            for (int j = 0; j < V; ++j) y[j] = (double(x[j]) * ... * factors[j]);
        }
    } else {
#pragma unroll
        for (int j = 0; j < V; ++j) y[j] = x[j], ((y[j] = times(y[j], factors[j])), ...);
    }
}

// The rest is for epilogue functions, whose values may be bool, integers, real or complex.

// Declares an array of V values of another type than Math, and goes on to define the one at j.
#define TYPED(Type, name)                                                                          \
    Type name[V];                                                                                  \
    _Pragma("unroll") for (int j = 0; j < V; ++j) name[j]

template <class T> constexpr bool is_real = same<T, float> || same<T, double>;
inline float infinity() { return from_word(INFINITE<float>); }

// Unlike `convert`, it cuts a fraction off.
template <class To, class From> To cast(From x) {
    if constexpr (same<To, bool>) return !(x == From(0));
    else if constexpr (same<To, int8> || same<To, uint8> || same<To, int16>) return To(int32(x));
    else return convert<To>(x);
}

template <class R> Complex<R> operator-(Complex<R> x, Complex<R> y) { return x + -y; }
template <class W> W conj(W x) {
    if constexpr (is_complex<W>) x.im = -x.im;
    return x;
}
template <class W> PartOf<W> real(W x) { return convert<PartOf<W>>(x); }
template <class W> PartOf<W> imag(W x) {
    if constexpr (is_complex<W>) return x.im;
    else return 0;
}
template <class W> PartOf<W> magnitude(W x) {
    if constexpr (is_complex<W>) return hypot(x.re, x.im);
    else if constexpr (is_real<W>) return fabs(x);
    else return x < 0 ? -x : x;
}
template <class W> W sign(W x) { return x > 0 ? 1 : x < 0 ? -1 : x; }
template <class W> W invert(W x) { return same<W, bool> ? !x : ~int64(x); }

// The compiler never contracts these with a sum, so two kernels get the same bits.
inline float rounded_multiply(float x, float y) { return __fmul_rn(x, y); }
inline double rounded_multiply(double x, double y) { return __dmul_rn(x, y); }

// These give NaN if either is.
template <class W> W maximum(W x, W y) {
#if __CUDA_ARCH__ >= 800
    if constexpr (same<W, float>) asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    else
#endif
        x = x > y || x != x ? x : y;
    return x;
}
template <class W> W minimum(W x, W y) {
#if __CUDA_ARCH__ >= 800
    if constexpr (same<W, float>) asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    else
#endif
        x = x < y || x != x ? x : y;
    return x;
}

// In float32 these have no slow path to call. Each is within two units of the last place of its
// result, or of its argument.
inline float divide(float x, float y) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
}
inline double divide(double x, double y) { return x / y; }
template <class R> Complex<R> divide(Complex<R> x, Complex<R> y) {
    const R size = fmax(fabs(y.re), fabs(y.im)), re = divide(y.re, size), im = divide(y.im, size);
    const R below = y.re * re + y.im * im;
    return {divide(x.re * re + x.im * im, below), divide(x.im * re - x.re * im, below)};
}
inline float fast_sqrt(float x) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
}
inline double fast_sqrt(double x) { return sqrt(x); }
template <class R> R fast_sin(R x) { return sinpi(x * R(0.3183098861837907)); }
template <class R> R fast_cos(R x) { return cospi(x * R(0.3183098861837907)); }
inline float fast_exp(float x) { // a subnormal result becomes 0
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.4426950408889634f));
    return x;
}
inline double fast_exp(double x) { return exp(x); }
template <class R> Complex<R> fast_exp(Complex<R> x) {
    const R size = fast_exp(x.re);
    return {size * fast_cos(x.im), x.im == 0 ? x.im : size * fast_sin(x.im)};
}

template <class W> W power(W x, W y) {
    if constexpr (is_real<W>) {
        const W size = y == 0 || fabs(x) == 1 ? 1 : exp2(y * log2(fabs(x)));
        const bool is_undefined = y != y && x != 1 || x < 0 && x > -infinity();
        if (y != rint(y)) return is_undefined ? not_a_number() : size;
        return y / 2 != rint(y / 2) ? copysign(size, x) : size;
    } else {
        W result = y >= 0 || x == 1 || x == -1;
        for (y = magnitude(y); y > 0; y /= 2, x *= x) result *= y % 2 ? x : 1;
        return result;
    }
}

// It has the sign of y, as in Python. An integer that is divided by zero gives 0, as in NumPy.
template <class W> W modulo(W x, W y) {
    W rest;
    if constexpr (is_real<W>) rest = fmod(x, y);
    else rest = y == 0 || y == -1 ? 0 : x % y;
    return rest != 0 && rest < 0 != y < 0 ? rest + y : rest;
}
template <class W> W floor_divide(W x, W y) {
    if constexpr (is_real<W>) {
        const W rest = fmod(x, y);
        return y == 0 ? divide(x, y) : rint(divide(x - rest, y)) - (rest != 0 && rest < 0 != y < 0);
    } else {
        return y == 0 ? 0 : x / y - (x % y != 0 && x < 0 != y < 0);
    }
}

} // namespace blasplan
