// One sweep over strided memory, through an epilogue. Extents are arguments.

#pragma once

#include "common/epilogue.cuh"

namespace blasplan {

enum Summing { NO_SUM, SHORT_SUM, LONG_SUM };

struct PassConfig {
    int width, lane; // a thread takes `width` elements along that axis
    bool is_striped;
    int rounds; // in which a thread takes so many
    Summing summing;
    bool is_padded; // with zeros, outside the valid part of each axis
};

// Eight 16-bit elements that are not aligned, from the aligned pieces in which they lie.
template <class X, class W> void load_realigned(W (&y)[8], const auto &args, const auto &at) {
    const int count = at.has(0) ? min(at.end - at.along_lane(), decltype(at.end)(8)) : 0;
    const auto first = X::data(args) + offset_of<X>(args, at);
    const uint32 skew = uint64(first) / 2 % 8;
    const auto from = reinterpret_cast<const uint4 *>(first - skew);
    uint4 low = {}, high = {};
    if (count > 0) low = from[0];
    if (skew + count > 8) high = from[1];
    low = realigned(low, high, skew);
    typename X::Type elements[8];
    memcpy(elements, &low, sizeof(elements));
#pragma unroll
    for (int j = 0; j < 8; ++j) y[j] = j < count ? value_of<X, W>(elements[j]) : W(0);
}

template <class X, class W, int V, class Args>
void add_up(W (&y)[V], const Args &args, const auto &at, int64 first, int64 end) {
#pragma unroll 8
    for (int64 k = first; k < end; ++k) {
        W x[V];
        load<X>(x, args, at, k * X::stride(args, Args::K));
#pragma unroll
        for (int j = 0; j < V; ++j) y[j] = y[j] + x[j];
    }
}

template <PassConfig C, class X, class Epilogue, class Args> void pass(const Args &args) {
    using Math = Epilogue::Math;
    using Index = Args::Index;
    constexpr int V = C.width, FEW_BLOCKS = 1024; // which a large GPU runs all at once
    // The next kernel's early start hides a brief sweep, but slows a long one.
    gridDim.x <= FEW_BLOCKS ? pdl_wait() : pdl_wait<false>();
    typename Epilogue::Amax amax;
#pragma unroll 2
    for (int round = 0; round < C.rounds; ++round) {
        const Index thread = (Index(blockIdx.x) * C.rounds + round) * THREADS + threadIdx.x;
        if (thread >= Index(args.count)) break;
        const auto at = Place<Args, C.lane>::template of_thread<V, C.is_striped>(args, thread);
        Math y[V] = {};
        if constexpr (C.summing == SHORT_SUM) {
            add_up<X>(y, args, at, 0, args.k);
        } else if constexpr (C.summing == LONG_SUM) {
            Math partial[V] = {};
            for (int64 k = 0; k < args.k; k += KAHAN_K) {
                add_up<X>(partial, args, at, k, min(k + KAHAN_K, args.k));
#pragma unroll
                for (int j = 0; j < V; ++j) promote(y[j], partial[j]);
            }
        } else if constexpr (X::present) {
            auto source = at;
            if constexpr (C.is_padded) {
                source.end = args.axes[C.lane].valid;
#pragma unroll
                for (int d = 0; d < Args::RANK; ++d)
                    if (at.index[d] >= Index(args.axes[d].valid)) source.end = 0;
            }
            if constexpr (X::mode == VECTOR && X::bits == 16 && X::align % 16 > 1 && V == 8)
                load_realigned<X>(y, args, source);
            else load<X>(y, args, source);
        }
        finish<Epilogue>(y, args, at, amax);
    }
    amax.close();
}

} // namespace blasplan
