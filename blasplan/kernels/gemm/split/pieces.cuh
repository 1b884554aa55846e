// Splitting float32 into 16-bit pieces whose sum it is, after scaling it by a power of two.
//
// bfloat16 has float32's range, and three pieces have all its digits. The scale lifts subnormals to
// where the last piece still has them. float16 needs a scale for each row, from exponents.cuh.

#pragma once

#include "common/access.cuh"
#include "common/pairs.cuh"

namespace blasplan {

constexpr int BFLOAT16_EXPONENT = 23;

inline float exp2_of(int exponent) { return __int_as_float(127 + exponent << 23); }

// Two numbers at a time. One that is not finite once it is scaled gives a piece that is NaN.
template <class Piece, int COUNT> void split(uint32 (&pairs)[COUNT], float x, float y, float scale) {
    x *= scale, y *= scale;
#pragma unroll
    for (uint32 &pair : pairs) {
        pair = Pair<Piece>::of(x, y);
        x -= widen(Piece{uint16(pair)});
        y -= same<Piece, bfloat16> ? from_word(pair & 0xffff0000) : widen(Piece{uint16(pair >> 16)});
    }
}

// The exponent of the scale for a row of `a`, or a column of `b`, that is so far into the tile.
template <class Exponents, int AXIS> int exponent_at(const auto &args, const auto &work, uint32 mn) {
    if constexpr (!Exponents::present) return BFLOAT16_EXPONENT;
    const int64 index = work.corner.index[AXIS] + min(mn, (AXIS ? work.columns : work.rows) - 1);
    const int64 matrix = offset_of<Exponents, 2>(args, work.corner);
    return Exponents::data(args)[matrix + index * Exponents::stride(args, AXIS)];
}

} // namespace blasplan
