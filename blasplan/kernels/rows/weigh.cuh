// `Weigh` in weigh.py. SHARERS threads share a row: one warp, or the whole block.

#pragma once

#include "common/access.cuh"

namespace blasplan {

template <int SHARERS, class Math> Math sum_among(Math x) {
    for (int step = 16; step; step /= 2) x += __shfl_xor_sync(~0u, x, step);
    if constexpr (SHARERS > 32) {
        __shared__ Math partials[SHARERS / 32];
        if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = x;
        __syncthreads();
        x = 0;
        for (int warp = 0; warp < SHARERS / 32; ++warp) x += partials[warp];
    }
    return x;
}

template <int SHARERS, int V, bool IS_STRIPED, class Math, class X, class A, class Alpha,
          class Offsets, class Out, class Aux, class Dots, class Args>
void weigh(const Args &args) {
    pdl_wait();
    const auto thread = global_thread<Args>();
    if (thread >= args.threads()) return;
    auto at = Place<Args, 0>::template of_thread<V, IS_STRIPED>(args, thread);
    at.gap = IS_STRIPED ? SHARERS : 1;

    bool is_owned = true;
    if constexpr (Offsets::present) is_owned = int64(at.index[1]) < read<Offsets, int64>(args, 0);
    const Math weight = is_owned ? read<Alpha, Math>(args, offset_of<Alpha, 1>(args, at)) : 0;
    Math dot = 0;
    for (; at.index[0] < at.end; at.index[0] += SHARERS * V) {
        Math x[V] = {}, a[V] = {};
        if (is_owned) load<X>(x, args, at), load<A>(a, args, at);
#pragma unroll
        for (int j = 0; j < V; ++j) dot += x[j] * a[j], x[j] *= weight, a[j] *= weight;
        store<Out>(x, args, at);
        if constexpr (Aux::present) store<Aux>(a, args, at);
    }
    dot = sum_among<SHARERS>(dot);
    if (threadIdx.x % SHARERS == 0)
        Dots::data(args)[offset_of<Dots, 1>(args, at)] = convert<typename Dots::Type>(dot);
}

} // namespace blasplan
