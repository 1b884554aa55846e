// Splitting an operand into two float16 pieces, under a power of two for each 64 real numbers of a
// row. A row of the result has the 64 high pieces, then the 64 low ones, and so on.
//
// A complex `b` gives two such arrays, which take a row of `a` to a real and to an imaginary part.
// One has (re, -im), and the other (im, re).

#pragma once

#include "common/access.cuh"
#include "common/pairs.cuh"

namespace blasplan {

// The product of two low pieces is left out. So an infinity goes there, under a high piece that has
// only its sign, and no high piece is zero unless its number is. Then the sums follow IEEE.
inline float high_piece(float x, float scaled) {
    const float size = fabsf(x) <= MOST_FINITE ? fmaxf(fabsf(scaled), x == 0 ? 0 : 0x1p-24f) : 1;
    return widen(convert<float16>(copysignf(size, x)));
}

// A block takes 64 rows. Axis 0 counts along K, and axis 1 the rows.
template <bool IS_ALONG_K, class X, class Out, class Twin, class Scales, class Args>
void presplit(const Args &args) {
    constexpr int PARTS = X::bits / 32, LENGTH = 64 / PARTS, LOADS = 64 * LENGTH / THREADS;
    __shared__ float tile[64][65];
    Place<Args, 0> at;
    at.unravel(args, blockIdx.x);
    const int64 top = 64 * int64(at.index[1]), start = LENGTH * int64(at.index[0]);
    const int rows = min(args.axes[1].valid - top, 64ll),
              length = min(args.k - start, int64(LENGTH));
    const auto origin = [&]<class A>(A) {
        return A::data(args) + offset_of<A, 2>(args, at) + top * A::stride(args, 1);
    };
    pdl_wait();

    // Neighbouring threads lie along whichever axis is closer in memory.
    constexpr int ACROSS = IS_ALONG_K ? LENGTH : 64, STEP = THREADS / ACROSS;
    const int near = threadIdx.x % ACROSS, far = threadIdx.x / ACROSS;
    const int row = IS_ALONG_K ? far : near, k = IS_ALONG_K ? near : far;
    const auto *first = origin(X()) + row * X::stride(args, 1) + (start + k) * X::stride(args, 0);
    typename X::Type found[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
        const bool exists =
            row + IS_ALONG_K * STEP * i < rows && k + !IS_ALONG_K * STEP * i < length;
        found[i] = flip<X>(exists ? first[STEP * i * X::stride(args, IS_ALONG_K)] : 0.f);
    }
#pragma unroll
    for (int i = 0; i < LOADS; ++i)
        memcpy(&tile[row + IS_ALONG_K * STEP * i][PARTS * (k + !IS_ALONG_K * STEP * i)], &found[i],
               4 * PARTS);
    __syncthreads();

#pragma unroll
    for (int line = threadIdx.x / 8; line < 64; line += THREADS / 8) { // eight threads to each
        const int column = threadIdx.x % 8 * 8;
        float x[8], most = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            x[i] = tile[line][column + i];
            most = fmaxf(most, fabsf(x[i]) <= MOST_FINITE ? fabsf(x[i]) : 0);
        }
#pragma unroll
        for (int step = 1; step < 8; step *= 2)
            most = fmaxf(most, __shfl_xor_sync(~0u, most, step));
        if (line >= rows) continue;
        // The largest comes to lie between 2^14 and 2^15.
        const uint32 exponent = max(int(word_of(most) >> 23) - 14, 1);
        if (column == 0)
            origin(Scales())[line + at.index[0] * Scales::stride(args, 0)] =
                from_word(exponent << 23);
        uint32 pairs[2][4];
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
            const float scale = from_word(254 - exponent << 23),
                        y[] = {x[i] * scale, x[i + 1] * scale};
            const float high[] = {high_piece(x[i], y[0]), high_piece(x[i + 1], y[1])};
            pairs[0][i / 2] = Pair<float16>::of(high[0], high[1]);
            pairs[1][i / 2] = Pair<float16>::of(y[0] - high[0], y[1] - high[1]);
        }
        const auto put = [&]<class A>(A array, auto of) {
            auto *target =
                origin(array) + line * A::stride(args, 1) + 128 * int64(at.index[0]) + column;
#pragma unroll
            for (int i = 0; i < 2; ++i)
                *reinterpret_cast<uint4 *>(target + 64 * i) = {of(pairs[i][0]), of(pairs[i][1]),
                                                               of(pairs[i][2]), of(pairs[i][3])};
        };
        put(Out(), [](uint32 pair) { return pair ^ uint32(Twin::present) << 31; });
        if constexpr (Twin::present)
            put(Twin(), [](uint32 pair) { return __byte_perm(pair, 0, 0x1032); });
    }
}

} // namespace blasplan
