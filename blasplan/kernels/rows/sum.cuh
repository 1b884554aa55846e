// `SumRows` in sum.py. Each thread has V elements of a row of the result, and asks for AHEAD terms
// before it adds the first. So many neighbours share a row, and read one index and one weight each.
// So that no load waits behind a branch, one that is not wanted reads row 0.

#pragma once

#include "common/access.cuh"

namespace blasplan {

template <int V, int AHEAD, class Math, class X, class Indices, class Weights, class Out, class Args>
void sum_rows(const Args &args) {
    using Piece = Vector<typename X::Type, V, X::align>;
    const auto thread = global_thread<Args>();
    if (thread >= args.threads()) return;
    auto at = Place<Args, 0>::template of_thread<V, false>(args, thread);
    const bool is_inside = at.has(0);
    if (!is_inside) at.index[0] = 0;
    const uint32 terms = args.k, count = args.axes[1].valid; // the rows of X
    const uint32 own = threadIdx.x % AHEAD, leader = threadIdx.x % 32 - own;
    const auto element = [&]<class A>(A, uint32 k) {
        return A::data(args) + offset_of<A>(args, at) + k * A::stride(args, Args::K);
    };
    const auto of_term = [](auto x, int i) { return __shfl_sync(~0u, x, i, AHEAD); };

    pdl_wait();
    Math y[V] = {};
    uint32 first = 0;
#pragma unroll 1
    do {
        const uint32 k = first + own, row = *element(Indices(), min(k, terms - 1));
        Math weight = 1;
        if constexpr (Weights::present)
            weight = value_of<Weights, Math>(*element(Weights(), min(k, terms - 1)));
        Piece x[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; ++i)
            x[i] = *reinterpret_cast<const Piece *>(element(X(), of_term(row < count ? row : 0, i)));
        const uint32 wanted = __ballot_sync(~0u, row < count && k < terms) >> leader;
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            const Math factor = of_term(weight, i);
#pragma unroll
            for (int j = 0; j < V; ++j) {
                const Math sum = y[j] + factor * value_of<X, Math>(x[i].elements[j]);
                y[j] = wanted >> i & 1 ? sum : y[j];
            }
        }
    } while ((first += AHEAD) < terms);
    if (is_inside) store<Out>(y, args, at);
}

} // namespace blasplan
