// A product of up to three operands in any layouts, summed over the axes from `kept` on. A block
// has one box of results, and goes through boxes of terms. Axis `kept - 1` counts partial sums.

#pragma once

#include "common/epilogue.cuh"
#include "contraction/cover.cuh"

namespace blasplan {

struct ContractionConfig {
    int kept;
    bool loops;   // a block may have several boxes of terms
    int elements; // of shared memory
};

// An operand's part of a box, on its way through registers to shared memory.
template <class A, class Load> struct Operand {
    static constexpr int RANK = Load::RANK, COUNT = A::present ? Load::count(0, RANK) : 0;
    static constexpr bool present = A::present;
    static constexpr bool varies(int d) { return d < RANK && (Load::has(d) || varies(d + 1)); }
    A::Type held[COUNT + !COUNT];

    void fetch(const auto &args, const auto &box) {
#pragma unroll
        for (int n = 0; n < COUNT; ++n)
            if (Load::is_busy() && Load::template is_inside<0, RANK>(n, box.left))
                held[n] = A::data(args)[Load::template offset<A, RANK>(n, args, box.origin)];
    }

    template <class Math> void put(Math *shared, const auto &box) const {
#pragma unroll
        for (int n = 0; n < COUNT; ++n)
            if (Load::is_busy() && Load::template is_inside<0, RANK>(n, box.left))
                shared[Load::start() + Load::template place<Load, 0, RANK>(n)] =
                    value_of<A, Math>(held[n]);
    }

    template <class Work, int KEPT> static auto at(const auto *shared, int result, int term) {
        return shared[Load::start() + Work::template place<Load, 0, KEPT>(result) +
                      Work::template place<Load, KEPT, RANK>(term)];
    }
};

// Where threads share the terms, those of one result are OWNERS apart. The first gets the total.
template <int BUSY, int SHARERS, class Math, int RESULTS>
void join(Math (&sums)[RESULTS], Math *shared) {
    constexpr int OWNERS = BUSY / SHARERS;
#pragma unroll
    for (int n = 0; n < RESULTS * (SHARERS > 1); ++n) {
#pragma unroll
        for (int half = THREADS / 2; half; half /= 2) {
            if (half >= SHARERS) continue;
            __syncthreads();
            shared[threadIdx.x] = sums[n];
            __syncthreads();
            if (threadIdx.x < min(half * OWNERS, BUSY - half * OWNERS))
                sums[n] = sums[n] + shared[threadIdx.x + half * OWNERS];
        }
    }
}

// Work is the cover in which the threads multiply. Without an Epilogue, the sums are just stored.
template <ContractionConfig CONFIG, class Math, class Work, class Out, class A, class B, class C,
          class Epilogue, class Args>
void contraction(const Args &args) {
    using Index = Args::Index;
    constexpr int KEPT = CONFIG.kept, RANK = Args::RANK;
    constexpr int RESULTS = Work::count(0, KEPT), TERMS = Work::count(KEPT, RANK);
    constexpr int BUSY = Work::threads(), SHARERS = Work::threads(KEPT);
    constexpr bool SCALES_SUMS = !C::varies(KEPT); // and not each term
    __shared__ Math shared[CONFIG.elements];
    const auto times = [&]<class X>(Math x, const X &, int result, int term) {
        if constexpr (X::present) return x * X::template at<Work, KEPT>(shared, result, term);
        else return x;
    };

    A a;
    B b;
    C c;
    Box<typename Work::Side, Args> box;
    box.template move<0, KEPT>(args, blockIdx.x);
    Index round = CONFIG.loops ? box.origin[KEPT - 1] : 0;
    box.template move<KEPT, RANK>(args, round);
    pdl_wait();
    a.fetch(args, box), b.fetch(args, box), c.fetch(args, box);

    Math sums[RESULTS] = {};
    while (true) {
        a.put(shared, box), b.put(shared, box), c.put(shared, box);
        __syncthreads();
        const auto arrived = box;
        round += Index(args.axes[KEPT - 1].extent);
        const bool has_more = CONFIG.loops && round < Index(args.k);
        if (has_more) {
            box.template move<KEPT, RANK>(args, round);
            a.fetch(args, box), b.fetch(args, box), c.fetch(args, box);
        }
        if (CONFIG.loops) __syncwarp(); // mixed with the arithmetic, the loads take more registers
        if (Work::is_busy()) {
#pragma unroll
            for (int term = 0; term < TERMS; ++term) {
                if (!Work::template is_inside<KEPT, RANK>(term, arrived.left)) continue;
#pragma unroll
                for (int n = 0; n < RESULTS; ++n) {
                    Math x = A::template at<Work, KEPT>(shared, n, term);
                    if constexpr (!SCALES_SUMS) x = times(x, c, n, term);
                    if constexpr (KEPT == RANK) sums[n] = times(x, b, n, term);
                    else if constexpr (!B::present) sums[n] = sums[n] + x;
                    else multiply_add(sums[n], x, B::template at<Work, KEPT>(shared, n, term));
                }
            }
        }
        if (!has_more) break;
        __syncthreads();
    }
    if constexpr (SCALES_SUMS) {
#pragma unroll
        for (int n = 0; n < RESULTS; ++n) sums[n] = times(sums[n], c, n, 0);
    }
    join<BUSY, SHARERS>(sums, shared);

    if (threadIdx.x >= BUSY / SHARERS) return;
    if constexpr (same<Epilogue, void>) {
#pragma unroll
        for (int n = 0; n < RESULTS; ++n)
            if (Work::template is_inside<0, KEPT>(n, box.left))
                Out::data(args)[Work::template offset<Out, KEPT>(n, args, box.origin)] =
                    element_of<Out>(sums[n]);
    } else {
        // A few at a time, as the addresses of them all would not fit in the registers.
        constexpr int FEW = 4;
        typename Epilogue::Amax none;
#pragma unroll 1
        for (int done = 0; done < RESULTS; done += FEW) {
#pragma unroll
            for (int j = 0; j < FEW && j < RESULTS; ++j) {
                const int n = done + j;
                if (n >= RESULTS || !Work::template is_inside<0, KEPT>(n, box.left)) continue;
                const Math sum[] = {sums[j]};
                finish<Epilogue>(sum, args, Work::template alone<KEPT, Args>(n, box.origin), none);
            }
#pragma unroll
            for (int j = FEW; j < RESULTS; ++j) sums[j - FEW] = sums[j];
        }
    }
}

} // namespace blasplan
