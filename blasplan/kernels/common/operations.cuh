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

} // namespace blasplan
