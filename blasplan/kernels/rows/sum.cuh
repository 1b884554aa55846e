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
    const uint32 terms = args.k, count = args.axes[1].valid; // the rows of X
    const auto element = [&]<class A>(A, uint32 k) {
        return A::data(args) + offset_of<A>(args, at) + k * A::stride(args, Args::K);
    };
    Math y[V] = {};
#pragma unroll 1
    for (uint32 first = 0; first < terms; first += AHEAD) {
        uint32 rows[AHEAD];
        Math weights[AHEAD];
        Piece x[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            const uint32 k = min(first + i, terms - 1);
            rows[i] = *element(Indices(), k);
            if constexpr (!Weights::present) weights[i] = 1;
            else weights[i] = value_of<Weights, Math>(*element(Weights(), k));
        }
#pragma unroll
        for (int i = 0; i < AHEAD; ++i)
            x[i] = *reinterpret_cast<const Piece *>(element(X(), rows[i] < count ? rows[i] : 0));
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            const bool is_wanted = rows[i] < count && first + i < terms;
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
