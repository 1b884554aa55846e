// Some threads share a block, which is axes 0 and 1. They find its peak, agree on a scale, and then
// write the values, 8 at a time. A block too large for their registers is read twice.

#pragma once

#include "common/access.cuh"
#include "quantize/scales.cuh"

namespace blasplan {

struct QuantizeConfig {
    int threads;    // that share a block
    bool fits;      // in their registers
    bool in_halves; // GGUF's order: byte i of a block has element i low and element i + 16 high
};

// Integers that order values by magnitude, then positive above negative. NaN is the highest.
template <class Real, bool IS_SIGNED> struct Ranking {
    using Rank = Word<Real>;
    static constexpr int SIGN = 8 * sizeof(Real) - 1;

    static Rank of(Real x) {
        Rank word = word_of(x);
        return IS_SIGNED ? (word << 1 | word >> SIGN) ^ 1 : word << 1;
    }
    static Real value(Rank rank) { return from_word(rank >> 1 | (IS_SIGNED ? ~rank << SIGN : 0)); }

    // With infinity left out.
    static Rank highest(const Real (&x)[8]) {
        Rank rank = 0;
#pragma unroll
        for (int j = 0; j < 8; ++j) rank = max(rank, of(x[j]));
        if (rank >> 1 != INFINITE<Real>) return rank;
        rank = 0;
#pragma unroll
        for (int j = 0; j < 8; ++j) rank = max(rank, isinf(x[j]) ? 0 : of(x[j]));
        return rank;
    }
};

template <int SHARERS, class Rank> Rank max_among(Rank rank) {
#pragma unroll
    for (int step = (SHARERS < 32 ? SHARERS : 32) / 2; step; step /= 2)
        rank = max(rank, __shfl_xor_sync(~0u, rank, step));
    if constexpr (SHARERS > 32) {
        __shared__ Rank of_warp[THREADS / 32];
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = rank;
        __syncthreads();
#pragma unroll
        for (int w = 0; w < SHARERS / 32; ++w)
            rank = max(rank, of_warp[threadIdx.x / SHARERS * (SHARERS / 32) + w]);
    }
    return rank;
}

// In GGUF's order, a thread's four bytes take four values from each of two threads.
inline uint32 interleave(uint32 codes) {
    uint32 quarter = threadIdx.x % 4, mixed = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        uint32 four = __shfl_sync(~0u, codes, quarter / 2 + 2 * half, 4) >> 16 * (quarter % 2);
        uint32 pairs = __byte_perm(four, 0, 0x4140);
        mixed |= ((pairs | pairs << 4) & 0x0f0f0f0f) << 4 * half;
    }
    return mixed;
}

// Only the first of the blocks that share an entry writes it.
template <class A, class Args>
void put(const Args &args, const Place<Args, 0> &at, bool does, typename A::Type value) {
#pragma unroll
    for (int d = 2; d < Args::RANK; ++d) does &= A::stride(args, d) || !at.index[d];
    if (does) A::data(args)[offset_of<A, 2>(args, at)] = value;
}

template <QuantizeConfig C, ScaleRule R, class X, class Out, class Scale, class Peak, class Global,
          class Args>
void quantize(const Args &args) {
    using Index = Args::Index;
    using Value = Out::Type;
    using Real = Either<same<typename X::Type, double>, double, float>;
    using Ranks = Ranking<Real, same<Value, int4>>;
    constexpr bool IS_FP8 = same<Value, float8_e4m3fn> || same<Value, float8_e5m2>;
    constexpr bool SATURATES = same<Value, float4_e2m1fn> || (IS_FP8 && __CUDA_ARCH__ >= 890);
    constexpr bool MEASURES = Global::present || !Peak::present;

    pdl_wait();
    const Index pieces = args.axes[0].extent * args.axes[1].extent, own = threadIdx.x % C.threads;
    const Index block = global_thread<Args>() / C.threads, end = C.fits ? C.threads : pieces;
    const bool is_live = uint64(block) * pieces < args.count; // the others still join the shuffles
    Place<Args, 0> at;
    at.template unravel<2>(args, is_live ? block : 0);
    at.gap = 1;
    Real x[8];
    const auto fetch = [&](Index piece) {
        at.index[1] = args.quotient(piece, 0);
        at.index[0] = (piece - at.index[1] * Index(args.axes[0].extent)) * 8;
        at.end = is_live && piece < pieces ? args.columns : 0;
        load<X>(x, args, at);
    };

    Real peak = Peak::present ? read<Peak, Real>(args, offset_of<Peak, 2>(args, at)) : 0;
    float overall = 1;
    if constexpr (Global::present)
        put<Global>(args, at, is_live && !own, overall = global_scale_for<R>(peak));
    if constexpr (MEASURES) {
        typename Ranks::Rank rank = 0;
#pragma unroll 4
        for (Index piece = own; piece < end; piece += C.threads) {
            fetch(piece);
            rank = max(rank, Ranks::highest(x));
            if (C.fits) break;
        }
        peak = Ranks::value(max_among<C.threads>(rank));
    }
    const auto scale = scale_for<R, typename Scale::Type, Global::present>(peak, overall);
    put<Scale>(args, at, is_live && !own, scale);

    // The reciprocal of a tinier unit is infinite. Only FP8 values repeat the NaN of their scale.
    const float unit = widen(scale) * overall;
    const bool is_spoilt = !IS_FP8 && unit != unit;
    const bool is_rare =
        fabsf(unit) < 0x1p-127f || is_spoilt || (same<Real, double> && is_extreme<R>(peak));
    Real inverse = 1 / unit;
    if (is_rare)
        inverse = peak == 0 || is_spoilt ? 0 : 1 / (widen(scale) * (overall * Real(R.boost)));
#pragma unroll 4
    for (Index piece = own; piece < end; piece += C.threads) {
        if (!(C.fits && MEASURES)) fetch(piece);
        float y[8];
        if (is_rare) {
#pragma unroll
            for (int j = 0; j < 8; ++j) x[j] = inverse == 0 ? 0 : x[j] * Real(R.boost);
        }
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            y[j] = same<Real, double> && !is_rare ? float(x[j]) * float(inverse) : x[j] * inverse;
            if (!SATURATES) y[j] = clamp<float>(y[j], -fabsf(R.limit), R.top);
        }
        if constexpr (C.in_halves) store_codes<Out, 8>(interleave(pack<Out>(y)), args, at);
        else store<Out>(y, args, at);
        if (C.fits) break;
    }
}

} // namespace blasplan
