// Splitting float32 into bfloat16 pieces whose sum it is. They have its range, and three of them
// have all its digits.

#pragma once

#include "common/pairs.cuh"

namespace blasplan {

// Both operands are scaled by this, which lifts subnormals to where the last piece still has them.
constexpr float SPLIT_SCALE = 0x1p23f;

// Two numbers at a time. One that is not finite once it is scaled gives a piece that is NaN.
template <int COUNT> void split(uint32 (&pairs)[COUNT], float x, float y) {
    x *= SPLIT_SCALE, y *= SPLIT_SCALE;
#pragma unroll
    for (uint32 &pair : pairs) {
        pair = Pair<bfloat16>::of(x, y);
        x -= from_word(pair << 16), y -= from_word(pair & 0xffff0000);
    }
}

} // namespace blasplan
