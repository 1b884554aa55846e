// `Gather` and `AddRows` in indexed.py. Each thread has V elements of a row of the result.

#pragma once

#include "common/access.cuh"

namespace blasplan {

// Copy the rows of X that Indices names. X has `k` rows, and any other index gives zeros.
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

// The rows are added in the order of Indices.
template <int V, bool IS_STRIPED, class Math, class X, class Indices, class Offsets, class Out,
          class Args>
void add_rows(const Args &args) {
    constexpr int AHEAD = 4; // rows that are asked for before the first is added
    pdl_wait();
    const auto thread = global_thread<Args>();
    if (thread >= args.threads()) return;
    const auto at = Place<Args, 0>::template of_thread<V, IS_STRIPED>(args, thread);
    const int64 bound = offset_of<Offsets>(args, at);
    const int64 end = read<Offsets, int64>(args, bound + Offsets::stride(args, 1));
    Math y[V] = {};
    for (int64 first = read<Offsets, int64>(args, bound); first < end; first += AHEAD) {
        int64 rows[AHEAD];
        Math x[AHEAD][V] = {};
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            const int64 k = min(first + i, end - 1);
            rows[i] = read<Indices, int64>(args, k * Indices::stride(args, Args::K));
        }
#pragma unroll
        for (int i = 0; i < AHEAD; ++i)
            if (first + i < end) load<X>(x[i], args, at, rows[i] * X::stride(args, Args::K));
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
#pragma unroll
            for (int j = 0; j < V; ++j) y[j] = y[j] + x[i][j];
        }
    }
    store<Out>(y, args, at);
}

} // namespace blasplan
