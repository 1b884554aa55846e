// Copy the rows of X that Indices names. X has `k` rows, and any other index gives zeros.

#pragma once

#include "common/access.cuh"

namespace blasplan {

template <int V, bool IS_STRIPED, class Math, class X, class Indices, class Out, class Args>
void gather(const Args &args) {
    pdl_wait();
    const auto thread = global_thread<Args>();
    if (thread >= args.threads()) return;
    const auto at = Place<Args, 0>::template of_thread<V, IS_STRIPED>(args, thread);
    const int64 row = read<Indices, int64>(args, offset_of<Indices>(args, at));
    Math y[V] = {};
    if (row >= 0 && row < args.k) load<X>(y, args, at, row * X::stride(args, Args::K));
    store<Out>(y, args, at);
}

} // namespace blasplan
