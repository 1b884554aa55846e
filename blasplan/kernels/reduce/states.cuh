// What a lane keeps of the row or column that it reduces. Each state starts out empty, and has:
//
//   neutral()             the value that stands for an element past the end
//   add<P>(y, first)      takes the next P::V elements, of which j is at first + P::offset(j)
//   settle<P>()           after the last of them
//   merge(other, fetch)   takes another lane's state, whose fields `fetch` brings
//   result()

#pragma once

#include "common/operations.cuh"

namespace blasplan {

template <class W> W highest() {
    if constexpr (is_real<W>) return from_word(INFINITE<W>);
    else return Unsigned<sizeof(W)>(-1) >> 1;
}

// NaN is both the largest and the smallest value.
template <class W, bool IS_LARGEST> struct Order {
    static W worst() { return IS_LARGEST ? -highest<W>() - !is_real<W> : highest<W>(); }
    static bool may_beat(W x, W y) { return IS_LARGEST ? !(x <= y) : !(x >= y); }
    static bool beats(W x, W y) { return may_beat(x, y) & y == y; }
    static W better(W x, W y) { return IS_LARGEST ? maximum(x, y) : minimum(x, y); }
};

// Halves meet, so that no step waits for many others.
template <int COUNT, class W> W pairwise(const W *x, auto combine) {
    if constexpr (COUNT == 1) return *x;
    else
        return combine(pairwise<COUNT / 2>(x, combine),
                       pairwise<COUNT - COUNT / 2>(x + COUNT / 2, combine));
}
template <class W, int V> W sum_of(const W (&y)[V]) {
    return pairwise<V>(y, [](W p, W q) { return p + q; });
}
template <class O, class W, int V> W best_of(const W (&y)[V]) {
    return pairwise<V>(y, [](W p, W q) { return O::better(p, q); });
}

template <class W, int WIDTH> struct Total {
    W totals[WIDTH] = {};

    static W neutral() { return W(0); }
    template <class P> void add(const W (&y)[P::V], int) { *totals = *totals + sum_of(y); }
    template <class P> void settle() {}
    void merge(const Total &other, auto fetch) {
#pragma unroll
        for (int w = 0; w < WIDTH; ++w) totals[w] = totals[w] + fetch(other.totals[w]);
    }
    W result(int w = 0) const { return totals[w]; }
};

template <class W, bool IS_LARGEST> struct Extreme {
    using O = Order<W, IS_LARGEST>;
    W best = neutral();

    static W neutral() { return O::worst(); }
    template <class P> void add(const W (&y)[P::V], int) { best = O::better(best, best_of<O>(y)); }
    template <class P> void settle() {}
    void merge(const Extreme &other, auto fetch) { best = O::better(best, fetch(other.best)); }
    W result() const { return best; }
};

// Copying the V elements among which the best is takes fewer instructions than looking for it.
template <class W, bool IS_LARGEST, int V> struct Position {
    using O = Order<W, IS_LARGEST>;
    W best = neutral(), kept[V] = {neutral()};
    int position = 0;

    static W neutral() { return O::worst(); }
    template <class P> void add(const W (&y)[V], int first) {
        const W found = best_of<O>(y);
        if (O::beats(found, best)) {
            best = found, position = first;
#pragma unroll
            for (int j = 0; j < V; ++j) kept[j] = y[j];
        }
    }
    template <class P> void settle() {
        int offset = 0;
#pragma unroll
        for (int j = V - 1; j >= 0; --j)
            if (kept[j] == best | kept[j] != kept[j]) offset = P::offset(j);
        position += offset;
    }
    void merge(const Position &other, auto fetch) {
        const W found = fetch(other.best);
        const int at = fetch(other.position);
        if (O::beats(found, best) | at < position & !O::beats(best, found))
            best = found, position = at;
    }
    W result() const { return best; }
};

// `total` is the sum of exp(y - shift). The shift is always finite, so an infinity or a NaN ends up
// in the total.
template <class W> struct LogSumExp {
    static constexpr W FINITE = same<W, float> ? MOST_FINITE : 0x1.fffffffffffffp1023;
    W shift = -FINITE, total = 0;

    static W neutral() { return -highest<W>(); }
    template <class P> void add(const W (&y)[P::V], int) {
        const W most = pairwise<P::V>(y, [](W p, W q) { return fmax(p, q); });
        const W next = fmax(shift, fmin(most, FINITE));
        W terms[P::V];
#pragma unroll
        for (int j = 0; j < P::V; ++j) terms[j] = fast_exp(y[j] - next);
        total = fma(total, fast_exp(shift - next), sum_of(terms)), shift = next;
    }
    template <class P> void settle() {}
    void merge(const LogSumExp &other, auto fetch) {
        const W theirs = fetch(other.shift), next = fmax(shift, theirs);
        total = fma(total, fast_exp(shift - next), fetch(other.total) * fast_exp(theirs - next));
        shift = next;
    }
    W result() const { return shift + log(total); }
};

template <class W> struct Element {
    static constexpr int FOUND = -1, NOWHERE = -2;
    W value = neutral();
    int wanted = NOWHERE;

    static W neutral() {
        if constexpr (is_real<PartOf<W>>) return W(not_a_number());
        else return 0;
    }
    template <class P> void add(const W (&y)[P::V], int first) {
        if (const uint32 offset = wanted - first; offset <= P::offset(P::V - 1)) {
#pragma unroll
            for (int j = 0; j < P::V; ++j)
                if (offset == P::offset(j)) value = y[j], wanted = FOUND;
        }
    }
    template <class P> void settle() {}
    void merge(const Element &other, auto fetch) {
        const W theirs = fetch(other.value);
        if (fetch(other.wanted) == FOUND) value = theirs, wanted = FOUND;
    }
    W result() const { return value; }
};

} // namespace blasplan
