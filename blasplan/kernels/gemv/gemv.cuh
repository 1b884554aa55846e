// One row times weights of 4-bit integers. Such a product is over in a few microseconds, so nothing
// is staged: a block takes 16 rows of weights, and its warps share K. Under a gate those are the
// same 8 rows of both halves.
//
// Lane 4g + t loads 32 codes from each of the rows g and g + 8. The tensor cores multiply the bare
// integers. Columns 2t and 2t + 1 of their second operand have the activations for the two halves
// of those codes, and zeros for the others. So each lane gets the sums of its own codes, to scale.

#pragma once

#include "common/epilogue.cuh"
#include "common/format.cuh"
#include "common/mma.cuh"
#include "common/pairs.cuh"
#include "common/warp.cuh"
#include "siblings/norm.cuh"

namespace blasplan {

constexpr int LANE_K = 32, WARP_K = 4 * LANE_K;
// Integers are counted in this, so that a lane's sum is no larger than its activations.
constexpr float VALUE_UNIT = 512;

// Where a lane finds one of its rows.
template <class W, class Args> struct GemvRow {
    using CodeArray = W::CodeArray;
    using Scale = W::Scale;
    using Zero = W::Zero;
    const Args &args;
    const char *codes;
    const Scale::Type *scales;
    const Zero::Type *zeros;

    GemvRow(const Args &args, const Place<Args, 1> &corner, uint32 number, int half) : args(args) {
        const auto row = min(corner.index[1] + number, typename Args::Index(args.columns) - 1);
        const auto start = [&]<class A>(A, auto at) {
            return reinterpret_cast<const A::Type *>(args.data[A::slot + half]) +
                   offset_of<A, 2>(args, corner) + at * A::stride(args, 1);
        };
        codes = reinterpret_cast<const char *>(start(CodeArray(), row));
        scales = start(Scale(), W::block_of_row(row, half));
        zeros = start(Zero(), W::block_of_row(row, half));
    }

    const uint4 *codes_at(uint32 k) const {
        const int64 byte = W::past_gaps(k / 2, CodeArray::stride(args, Args::K));
        return reinterpret_cast<const uint4 *>(codes + byte);
    }
    template <class A> int64 entry(uint32 k) const {
        return W::block_of(k) * A::stride(args, Args::K);
    }
    void prefetch(uint32 k) const {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(codes_at(k)));
        asm volatile("prefetch.global.L2 [%0];" ::"l"(scales + entry<Scale>(k)));
    }
};

template <class Input, class W> struct GemvWeights {
    using Two = Pair<Input>;
    using Scale = W::Scale;
    using Zero = W::Zero;
    uint4 codes;
    float scale, zero;

    GemvWeights(const auto &row, uint32 k) : codes(*row.codes_at(k)) {
        scale = value_of<Scale, float>(row.scales[row.template entry<Scale>(k)]);
        if constexpr (Zero::present)
            zero = flip<typename W::CodeArray>(
                value_of<Zero, float>(row.zeros[row.template entry<Zero>(k)]));
    }

    // Bytes 0 and 2 of a word, or 1 and 3, have two codes of each half.
    uint32 pair(int word, int byte, int half) const {
        constexpr uint32 magic = constant_pair<Input>(MAGIC<Input>);
        constexpr uint32 unit = constant_pair<Input>(1 / VALUE_UNIT);
        constexpr uint32 origin =
            constant_pair<Input>(-(MAGIC<Input> + W::CODES.bias) / VALUE_UNIT);
        const uint32 bits = (&codes.x)[word] >> 8 * byte + 4 * half;
        const uint32 two = Two::fma(bits & 0x000f000f | in_register(magic), unit, origin);
        return Zero::present ? Two::fma(Two::of(zero, zero), unit ^ 0x80008000, two) : two;
    }
};

// Past the end of K, the first weights meet zeros. A branch would wait for each load in turn.
template <class W, class Input, class Args>
void add_warp_k(float (&sums)[2], const GemvRow<W, Args> (&from)[2], const Input *first, uint32 k) {
    const bool exists = k < uint32(from->args.k);
    const GemvWeights<Input, W> rows[] = {{from[0], exists * k}, {from[1], exists * k}};
    uint4 a[2] = {}; // 16 activations, in the two lanes whose columns have them
    if (exists && lane() / 8 == lane() % 4) {
        const auto own = reinterpret_cast<const uint4 *>(first + k + lane() / 4 % 2 * 16);
        a[0] = own[0], a[1] = own[1];
    }
    float halves[2][4] = {};
#pragma unroll
    for (int word = 0; word < 4; ++word) {
        const uint32 *x = &a[word / 2].x + word % 2 * 2;
        const uint32 even = __byte_perm(x[0], x[1], 0x5410), odd = __byte_perm(x[0], x[1], 0x7632);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            uint32 w[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) w[i] = rows[i % 2].pair(word, i / 2, half);
            TensorCore<Input>::mma(halves[half], w, even, odd);
        }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i)
        sums[i] = fmaf(halves[0][2 * i] + halves[1][2 * i + 1], rows[i].scale, sums[i]);
}

template <int WARPS, bool IS_GATED, class A, class W, class Epilogue, class Args>
void gemv(const Args &args, uint32 block = blockIdx.x) {
    constexpr int COLUMNS = 16 >> IS_GATED;
    __shared__ float partials[WARPS][16];
    __shared__ RowSquares<typename A::Type, WARPS> squares;
    Place<Args, 1> at;
    at.unravel(args, block);
    at.index[1] *= COLUMNS, at.gap = 1, at.end = args.columns;
    const GemvRow<W, Args> rows[] = {{args, at, lane() / 4, 0},
                                     {args, at, lane() / 4 + 8 * !IS_GATED, IS_GATED}};
    const auto a = A::data(args) + offset_of<A, 2>(args, at);
    const uint32 split = warp(); // a shuffle, in which every lane must take part
    const uint32 start = split * WARP_K, own = lane() % 4 * LANE_K;
    // The cache may be filled before the PDL wait: what the kernel ahead writes goes there too.
#pragma unroll 1
    for (uint32 k = start + own; k < uint32(args.k); k += WARPS * WARP_K)
        rows[0].prefetch(k), rows[1].prefetch(k);
    pdl_wait();
    if constexpr (is_normalized<Args>) squares.add_up(args);

    float sums[2] = {};
#pragma unroll 1
    for (uint32 k = start; k < uint32(args.k); k += WARPS * WARP_K)
        add_warp_k(sums, rows, a, k + own);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        sums[i] += __shfl_xor_sync(~0u, sums[i], 1), sums[i] += __shfl_xor_sync(~0u, sums[i], 2);
        if (lane() % 4 == 0) partials[split][lane() / 4 + 8 * i] = sums[i];
    }
    __syncthreads();
    if (threadIdx.x >= 32) return;

    float total = 0;
#pragma unroll
    for (int i = 0; i < WARPS; ++i) total += partials[i][lane() % 16];
    if constexpr (is_normalized<Args>) total *= squares.factors(args)(0);
    const float y[] = {flip<typename W::CodeArray>(total * VALUE_UNIT)};
    const float up[] = {__shfl_down_sync(~0u, y[0], 8)};
    typename Epilogue::Amax amax;
    at.index[1] += lane();
    if (lane() < COLUMNS && at.has(0)) finish<Epilogue>(y, up, args, at, amax);
    amax.close();
}

} // namespace blasplan
