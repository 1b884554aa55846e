// Reducing some lines, rows or columns, from their elements in registers to a result in memory.
//
// A line is cut into parts of `span` elements, and each part has a result of its own. Positions and
// indices count from the start of their part.

#pragma once

#include "common/epilogue.cuh"
#include "reduce/ranking.cuh"

namespace blasplan {

enum Kind { SUM, MAX, MIN, LOGSUMEXP, ARGMAX, ARGMIN, LARGEST, SMALLEST, TAKE, MATMUL };

// See steps/reductions.py. AXIS is 0 for M, and 1 for N. Where the elements are the results of
// earlier parts, `Indices` has the index of each within its own.
template <Kind KIND_, int AXIS_, int WIDTH_, class Output_, class Other_, class Indices_>
struct Reduction {
    using Output = Output_;
    using Other = Other_;
    using Indices = Indices_;
    static constexpr Kind KIND = KIND_;
    static constexpr int AXIS = AXIS_, WIDTH = WIDTH_;
};

// An epilogue with its reductions. Its `Outputs` are only those that are stored whole.
template <class Epilogue, class Whole, class... Reductions> struct Reducing : Epilogue {
    using Outputs = Whole;
};

template <class Args> struct WithParts : Args {
    int64 span;
    int64 unit;       // the elements of the product for which one stands
    int64 extents[2]; // of the whole product, where an index counts from its end
};

// A lane's elements lie GAP apart, in runs of RUN. LANES lanes share a line.
template <int V_, int LANES_, int GAP, int RUN = 1> struct Pattern {
    static constexpr int V = V_, LANES = LANES_;
    static constexpr uint32 offset(uint32 j) { return j / RUN * GAP + j % RUN; }
};

template <class T> T shuffled(T x, int mask) {
    if constexpr (is_complex<T>) return {shuffled(x.re, mask), shuffled(x.im, mask)};
    else return __shfl_xor_sync(~0u, x, mask);
}

// A row of a narrow matrix, or zeros. It is dense if the array has an alignment.
template <class A, class W, int WIDTH>
void read_row(W (&values)[WIDTH], const auto &args, int64 offset, bool exists) {
    constexpr Mode MODE = A::mode == STRIDED && A::align > 1 ? VECTOR : STRIDED;
    using Row = Array<typename A::Type, A::slot, MODE, A::align, A::conj, A::neg>;
    read<Row>(values, args, offset, A::stride(args, args.K), [&](int) { return exists; });
}

template <class R, class Math, class P, int COUNT> struct Lines {
    using Output = R::Output;
    using Other = R::Other;
    static constexpr Kind KIND = R::KIND;
    static constexpr int V = P::V, WIDTH = R::WIDTH, AXIS = R::AXIS;
    static constexpr bool IS_TOPK = KIND == LARGEST || KIND == SMALLEST;
    static constexpr bool IS_LARGEST = KIND == MAX || KIND == ARGMAX || KIND == LARGEST;
    // Only real parts have an order.
    using W = Either<KIND == SUM || KIND == MATMUL || KIND == TAKE, Math, PartOf<Math>>;

    static auto empty() {
        if constexpr (KIND == SUM || KIND == MATMUL) return Total<W, WIDTH>();
        else if constexpr (KIND == MAX || KIND == MIN) return Extreme<W, IS_LARGEST>();
        else if constexpr (KIND == LOGSUMEXP) return LogSumExp<W>();
        else if constexpr (KIND == TAKE) return Element<W>();
        else if constexpr (IS_TOPK) return TopK<W, IS_LARGEST, WIDTH, P::LANES>();
        else return Position<W, IS_LARGEST, V>();
    }
    using State = decltype(empty());
    State states[COUNT];

    // A line that does not exist reads nothing.
    template <class Args> void start(int line, const Args &args, const auto &at, bool exists) {
        if constexpr (KIND == TAKE) {
            const int64 extent = args.extents[AXIS];
            int64 index = exists ? read<Other, int64>(args, offset_of<Other>(args, at)) : extent;
            index += index < 0 ? extent : 0;
            if (uint64(index) < extent)
                states[line].wanted = uint32(index) / uint32(args.unit) % uint32(at.gap);
        }
    }

    // Where there are registers, it first adds these few terms, which keeps more digits.
    void add_products(const W (&y)[COUNT][V], auto load) {
        State sums[COUNT];
        State(&targets)[COUNT] = WIDTH > 2 ? states : sums;
#pragma unroll
        for (int j = 0; j < V; ++j) {
            W weights[WIDTH];
            load(weights, j);
#pragma unroll
            for (int i = 0; i < COUNT * WIDTH; ++i)
                multiply_add(targets[i / WIDTH].totals[i % WIDTH], y[i / WIDTH][j],
                             weights[i % WIDTH]);
        }
#pragma unroll
        for (int i = 0; i < COUNT * (WIDTH <= 2); ++i)
            states[i].merge(sums[i], [](W x) { return x; });
    }

    // `has(line, j)` says which exist, and `rows_of(Other())(values, j)` gets one of its rows.
    void add(const Math (&x)[COUNT * V], int first, auto has, auto rows_of) {
        W y[COUNT][V];
#pragma unroll
        for (int i = 0; i < COUNT * V; ++i) {
            const int line = i / V, j = i % V;
            y[line][j] = has(line, j) ? convert<W>(x[i]) : State::neutral();
        }
        if constexpr (KIND == MATMUL) {
            add_products(y, rows_of(Other()));
        } else {
#pragma unroll
            for (int line = 0; line < COUNT; ++line) {
                if constexpr (IS_TOPK)
                    states[line].template add<P>(y[line], first,
                                                 [&](int j) { return has(line, j); });
                else states[line].template add<P>(y[line], first);
            }
        }
    }

    // After which the first of the neighbours that share each line has its whole state.
    void merge() {
        if constexpr (!IS_TOPK) {
#pragma unroll
            for (State &state : states) {
                state.template settle<P>();
#pragma unroll
                for (int step = 1; step < P::LANES; step *= 2)
                    state.merge(state, [&](auto x) { return shuffled(x, step); });
            }
        }
    }

    // `at` is where the line's part starts, and its `gap` is the span. `own` counts the line's
    // lanes.
    template <class Args>
    static void write(const State &state, const Args &args, const auto &at, uint32 own) {
        auto part = at;
        part.index[AXIS] /= at.gap;
        const auto put = [&]<class A>(A, int w, auto x) {
            if constexpr (A::present)
                A::data(args)[offset_of<A>(args, part) + w * A::stride(args, Args::K)] =
                    element_of<A>(x);
        };
        const auto put_both = [&](int w, W value, uint32 position) {
            using Indices = R::Indices;
            int64 index = position;
            if constexpr (Indices::present) {
                const int64 inside = min(int64(position), args.columns - 1 - at.index[AXIS]);
                const int64 offset =
                    offset_of<Indices>(args, at) + inside * Indices::stride(args, AXIS);
                index = position / WIDTH * args.unit + read<Indices, int64>(args, offset);
            }
            put(Output(), w, index), put(Other(), w, value);
        };
        if constexpr (IS_TOPK) {
#pragma unroll
            for (int i = 0; i < State::EACH; ++i)
                if (const int w = own * State::EACH + i; w < WIDTH)
                    put_both(w, state.result(i), state.positions[i]);
        } else if (own == 0) {
            if constexpr (KIND == ARGMAX || KIND == ARGMIN) {
                put_both(0, state.result(), state.position);
            } else if constexpr (KIND == MATMUL) {
#pragma unroll
                for (int w = 0; w < WIDTH; ++w) put(Output(), w, state.result(w));
            } else {
                put(Output(), 0, state.result());
            }
        }
    }
};

// The lines of all those reductions that go along one axis.
template <class R> struct NoLines {};
template <int AXIS, class Math, class P, int COUNT, class... R>
struct AllLines : Either<R::AXIS == AXIS, Lines<R, Math, P, COUNT>, NoLines<R>>... {
    static constexpr bool IS_EMPTY = (... && (R::AXIS != AXIS));

    template <class One> void visit_one(auto visit) {
        if constexpr (One::AXIS == AXIS) visit(static_cast<Lines<One, Math, P, COUNT> &>(*this));
    }
    void each(auto visit) { (visit_one<R>(visit), ...); }
};

} // namespace blasplan
