// Threads that walk along lines, and run the epilogue and its reductions. Axis 0 is M, axis 1 is N,
// and the batch follows. Neighbouring lanes take neighbouring elements of a line.

#pragma once

#include "reduce/lines.cuh"

namespace blasplan {

struct SweepConfig {
    int axis;         // along which it reduces
    int lanes;        // that share a line
    int lines, width; // a thread takes so many lines, and so many elements of each at a time
    bool stores;      // the whole outputs too
};

template <SweepConfig C, class Epilogue> struct Sweep;

template <SweepConfig C, class Epilogue, class Whole, class... R>
struct Sweep<C, Reducing<Epilogue, Whole, R...>> {
    using Math = Epilogue::Math;
    using P = Pattern<C.width, C.lanes, C.lanes>;
    static constexpr int AXIS = C.axis, KEPT = 1 - AXIS, V = C.width;

    // From `corner` on, the thread has each `apart`th line below `end`, and `span` elements of
    // each. `sums(x, places)` gets some of the product. A whole warp calls this.
    template <class Args, class Index = Args::Index>
    static void run(const Args &args, Place<Args, AXIS> corner, Index apart, Index end, Index span,
                    auto sums) {
        using At = Place<Args, AXIS>;
        const Index extent = args.axes[AXIS].valid, own = threadIdx.x % C.lanes;
        const Index stop = corner.index[AXIS] + min(span, extent - corner.index[AXIS]);
        corner.gap = span;
        const auto line_at = [&](int line) {
            At at = corner;
            return at.index[KEPT] += line * apart, at;
        };
        const auto exists = [&](int line) { return line_at(line).index[KEPT] < end; };

        AllLines<AXIS, Math, P, C.lines, R...> all;
        typename Epilogue::Amax amax;
        all.each([&](auto &lines) {
            unrolled<C.lines>([&](int i) { lines.start(i, args, line_at(i), exists(i)); });
        });
#pragma unroll 1
        for (Index first = 0; first < min(span, extent); first += C.lanes * V) {
            At at[C.lines];
            unrolled<C.lines>([&](int i) {
                at[i] = line_at(i), at[i].index[AXIS] += first + own;
                at[i].gap = C.lanes, at[i].end = exists(i) ? stop : 0;
            });
            Math x[C.lines][V], y[C.lines][V], flat[C.lines * V];
            sums(x, at);
            const auto evaluate = [&]<class A>(A) {
                unrolled<C.lines>(
                    [&](int i) { compute<Epilogue, A>(y[i], x[i], x[i], args, at[i], amax); });
            };
            const auto rows_of = [&]<class A>(A) {
                return [&, start = offset_of<A>(args, *at)](auto &row, int j) {
                    read_row<A>(row, args, start + j * C.lanes * A::stride(args, AXIS), at->has(j));
                };
            };
            all.each([&]<class L>(L &lines) {
                evaluate(typename L::Output());
                unrolled<C.lines * V>([&](int i) { flat[i] = y[i / V][i % V]; });
                lines.add(flat, first + own, [&](int i, int j) { return at[i].has(j); }, rows_of);
            });
            if constexpr (C.stores)
                Whole::each([&]<class A>(A) {
                    evaluate(A());
                    unrolled<C.lines>([&](int i) { store<A>(y[i], args, at[i]); });
                });
        }
        all.each([&](auto &lines) {
            lines.merge();
            unrolled<C.lines>([&](int i) {
                if (exists(i)) lines.write(lines.states[i], args, line_at(i), own);
            });
        });
        amax.close();
    }

    // The grid counts rows, parts and matrices.
    template <class Args> static void run_grid(const Args &args, auto sums) {
        using Index = Args::Index;
        pdl_wait<false>();
        const Index number = Index(blockIdx.x) * (THREADS / C.lanes) + threadIdx.x / C.lanes;
        const bool exists = number < Index(args.count);
        Place<Args, 1> corner;
        corner.unravel(args, exists ? number : 0);
        corner.index[1] *= args.span;
        run(args, corner, Index(args.axes[0].extent), Index(exists ? args.axes[0].valid : 0),
            Index(args.span), sums);
    }
};

// Over a product that lies in memory, or over zeros.
template <SweepConfig C, class X, class Epilogue> void reduce(const auto &args) {
    Sweep<C, Epilogue>::run_grid(args, [&](auto &x, const auto &at) {
        if constexpr (X::present) load<X>(*x, args, *at);
        else read<X>(*x, args, 0, 0, [](int) { return false; });
    });
}

} // namespace blasplan
