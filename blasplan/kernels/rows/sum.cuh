// `SumRows` in sum.py. Each thread has V elements of a row of the result, and asks for AHEAD terms
// before it adds the first. So that no load waits behind a branch, one that is not wanted reads
// row 0.

#pragma once

#include "common/access.cuh"

namespace blasplan {

template <int V, int AHEAD, class Math, class X, class Indices, class Weights, class Out,
          class Args>
void sum_rows(const Args &args) {
    using Piece = Vector<typename X::Type, V, X::align>;
    pdl_wait();
    const auto thread = global_thread<Args>();
    if (thread >= args.threads()) return;
    const auto at = Place<Args, 0>::template of_thread<V, false>(args, thread);
    const uint32 count = args.axes[1].valid; // the rows of X
    const auto term = [&]<class A>(A, int64 k) {
        return offset_of<A, 1>(args, at) + min(k, args.k - 1) * A::stride(args, Args::K);
    };
    Math y[V] = {};
#pragma unroll 1
    for (int64 first = 0; first < args.k; first += AHEAD) {
        uint32 rows[AHEAD];
        Math weights[AHEAD];
        Piece x[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            rows[i] = read<Indices, uint32>(args, term(Indices(), first + i));
            if constexpr (!Weights::present) weights[i] = 1;
            else weights[i] = read<Weights, Math>(args, term(Weights(), first + i));
        }
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            const int64 row = rows[i] < count ? rows[i] : 0;
            const int64 offset = offset_of<X>(args, at) + row * X::stride(args, Args::K);
            x[i] = *reinterpret_cast<const Piece *>(X::data(args) + offset);
        }
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            const bool is_wanted = rows[i] < count && first + i < args.k;
#pragma unroll
            for (int j = 0; j < V; ++j) {
                const Math sum = y[j] + weights[i] * value_of<X, Math>(x[i].elements[j]);
                y[j] = is_wanted ? sum : y[j];
            }
        }
    }
    store<Out>(y, args, at);
}

} // namespace blasplan
