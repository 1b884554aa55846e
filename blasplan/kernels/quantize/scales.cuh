// From a block's peak to its scale. `ScaleRule` in scales.py explains the numbers, and the NumPy
// there gives the same bits.

#pragma once

#include "common/types.cuh"

namespace blasplan {

struct ScaleRule {
    double limit, top, reach, normal_scale, largest_scale, span, largest_global, faint, boost;
};

// Whether float32 would lose digits on the way from this peak to a scale, or overflow.
template <ScaleRule R, class Real> bool is_extreme(Real peak) {
    return (peak != 0 && fabs(peak) < Real(R.faint)) || fabs(peak) > Real(MOST_FINITE);
}

template <class T> T next_from_zero(T x) {
    if constexpr (same<T, float>) return from_word(word_of(x) + 1);
    else return ++x.code, x;
}

template <ScaleRule R, class Real> float global_scale_for(Real peak) {
    float overall = float(peak) / float(R.span);
    if (same<Real, double> && is_extreme<R>(peak)) overall = peak / R.span;
    if (overall < LEAST_NORMAL && overall * R.span < peak) overall = next_from_zero(overall);
    return clamp<float>(overall, 0, R.largest_global);
}

// The biased exponent of a float32, had it the range.
inline int exponent_of(float x) { return word_of(x) >> 23 & 255; }
inline int exponent_of(double x) { return int(word_of(x) >> 52 & 2047) - 1023 + 127; }

template <ScaleRule R, class Scale, bool HAS_GLOBAL, class Real>
Scale scale_for(Real peak, float overall) {
    if constexpr (same<Scale, float8_e8m0fnu>) { // the rule of the OCP microscaling formats
        Either<HAS_GLOBAL, double, Real> size = peak;
        if (HAS_GLOBAL && peak != 0) size /= overall;
        int exponent = exponent_of(size) - exponent_of(float(R.top)) + 127;
        return convert<Scale>(
            __uint_as_float(uint32(size != size ? 255 : min(max(exponent, 0), 254)) << 23));
    } else {
        float exact = overall == 0 ? 0
                      : HAS_GLOBAL ? float(peak) / float(R.limit) / overall
                                   : float(peak) / float(R.limit);
        if constexpr (HAS_GLOBAL || same<Real, double>)
            if (is_extreme<R>(peak)) exact = peak / overall / Real(R.limit);
        Scale scale = convert<Scale>(clamp<float>(exact, -R.largest_scale, R.largest_scale));
        const float size = fabsf(widen(scale));
        if (size < float(R.normal_scale) && peak != 0 && R.reach * size * overall < fabs(peak))
            scale = next_from_zero(scale);
        return scale;
    }
}

} // namespace blasplan
