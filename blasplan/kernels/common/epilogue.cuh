// Running an epilogue. Each is generated from its expression, by source.py, as a class with:
//
//   Math                the type of its arithmetic
//   Result, Outputs     the array that it stores last; all that it stores, in order
//   Amax                the reduction that a kernel keeps for it, and closes before it ends
//   apply(io, x, up)    which computes V results from the accumulators x, and `up` under a gate

#pragma once

#include "common/access.cuh"
#include "common/operations.cuh"

namespace blasplan {

// Declares an array of V values, and goes on to define the one at j.
#define ELEMENTWISE(name)                                                                          \
    Math name[V];                                                                                  \
    _Pragma("unroll") for (int j = 0; j < V; ++j) name[j]

template <class... Arrays> struct ArrayList {
    static void each(auto visit) { (visit(Arrays()), ...); }
};

// The largest magnitude so far. Magnitudes order as their bits do, with NaN above the rest, so an
// integer atomic gives the same answer in any order.
template <class A, bool SKIPS_INFINITY> struct Amax {
    using Real = A::Type;
    Word<Real> *address = nullptr, bits = 0;

    void publish() {
        if (address && bits > *address) atomicMax(address, bits);
    }

    template <class W, int V> void add(const W (&y)[V], const auto &args, const auto &at) {
        auto here = reinterpret_cast<Word<Real> *>(A::data(args)) + offset_of<A>(args, at);
        if (here != address) publish(), address = here, bits = 0;
#pragma unroll
        for (int j = 0; j < V; ++j) {
            Word<Real> size = word_of(convert<Real>(y[j])) & ~Word<Real>(0) >> 1;
            if (at.has(j) && !(SKIPS_INFINITY && size == INFINITE<Real>)) bits = max(bits, size);
        }
    }

    // Every thread of the warp must call this.
    void close() {
        if constexpr (A::present) {
            if (__all_sync(~0u, uint64(address) == __shfl_sync(~0u, uint64(address), 0))) {
                for (int step = 16; step; step /= 2)
                    bits = max(bits, __shfl_xor_sync(~0u, bits, step));
                if (threadIdx.x % 32) return;
            }
            publish();
        }
    }
};

// An epilogue's way to memory, for one thread's elements. What it stores to the array Held goes to
// `held` instead, and the other outputs go to memory only if STORES.
template <class Epilogue, class Held, bool STORES, class Args, class Place> struct Io {
    using Math = Epilogue::Math;
    const Args &args;
    const Place &at;
    Epilogue::Amax &amax;
    Math *held;

    Math scalar(int which) const {
        return convert<Math>(complex128(args.scalars[which][0], args.scalars[which][1]));
    }

    // Unless it `is_wanted`, nothing is read, and all is zero. Past the end, values may be any.
    template <class A, class W, int V> void load(A, W (&values)[V], bool is_wanted = true) const {
        Place own = at;
        own.end = is_wanted ? at.end : 0;
        blasplan::load<A>(values, args, own);
#pragma unroll
        for (int j = 1; j < V * (A::mode == BROADCAST); ++j) values[j] = values[0];
    }

    template <class A, int V> void store(A, const Math (&values)[V]) const {
        if constexpr (same<A, Held>) {
#pragma unroll
            for (int j = 0; j < V; ++j) held[j] = values[j];
        } else if constexpr (STORES) {
            blasplan::store<A>(values, args, at);
        }
    }

    template <int V> void reduce(const Math (&values)[V]) const {
        if constexpr (STORES || same<Held, typename Epilogue::Result>) amax.add(values, args, at);
    }
};

// Compute and store everything.
template <class Epilogue, class W, int V, class Args, class Place>
void finish(const W (&x)[V], const W (&up)[V], const Args &args, const Place &at, auto &amax) {
    Epilogue::apply(Io<Epilogue, void, true, Args, Place>{args, at, amax}, x, up);
}
template <class Epilogue, class W, int V>
void finish(const W (&x)[V], const auto &args, const auto &at, auto &amax) {
    finish<Epilogue>(x, x, args, at, amax);
}

// Compute the values `y` of one output, for a kernel that stores them in its own way. The compiler
// drops whatever only the other outputs need, unless those are to be stored too.
template <class Epilogue, class Output, bool STORES_OTHERS = false, class W, int V, class Args,
          class Place>
void compute(W (&y)[V], const W (&x)[V], const W (&up)[V], const Args &args, const Place &at,
             auto &amax) {
    Epilogue::apply(Io<Epilogue, Output, STORES_OTHERS, Args, Place>{args, at, amax, y}, x, up);
}

} // namespace blasplan
