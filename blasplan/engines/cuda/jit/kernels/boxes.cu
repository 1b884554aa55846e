// A product of up to three operands in any layouts, summed over the axes from KEPT on. A block has
// one box of results, and goes through boxes of terms. Axis KEPT - 1 counts partial sums.
//
// Row r of the tables says how the threads cover a box: to load operand r, or in row INPUTS to
// multiply. Along an axis there are SPREAD of them, DIVISOR apart, and each takes every SPREAD-th
// index. So after its first, each of a thread's places in shared memory is a constant further on.

template <int ROW> struct Cover {
    static constexpr int at(int d) { return ROW * RANK + d; }
    static constexpr bool has(int d) { return ROW == INPUTS || PITCH[at(d)]; }
    static constexpr int own(int d) { return has(d) ? (BOX[d] - 1) / SPREAD[at(d)] + 1 : 1; }
    static constexpr int count(int first, int end) {
        return first == end ? 1 : own(first) * count(first + 1, end);
    }
    static constexpr int threads(int d = 0) { return d == RANK ? 1 : SPREAD[at(d)] * threads(d + 1); }

    static bool is_busy() { return threads() == THREADS || threadIdx.x < threads(); }

    template <int D> static int first() {
        constexpr int divisor = DIVISOR[at(D)], spread = SPREAD[at(D)];
        return threadIdx.x / divisor % spread;
    }

    // How far the thread's n-th index lies past its first, counting through the axes from FROM on.
    template <int FROM, int D> static int further(int n) {
        constexpr int below = count(FROM, D), each = own(D), spread = SPREAD[at(D)];
        return n / below % each * spread;
    }

    template <int FROM, int END> static bool is_inside(int n, const int (&left)[RANK]) {
        bool inside = true;
        unrolled<END, FROM>([&](auto d) {
            constexpr int D = decltype(d)(), side = BOX[D];
            if constexpr (has(D) && (!IS_EVEN[D] || side % SPREAD[at(D)]))
                inside &= first<D>() < (IS_EVEN[D] ? side : left[D]) - further<FROM, D>(n);
        });
        return inside;
    }

    // In operand OP's part of shared memory.
    template <int OP, int FROM, int END> static int place(int n) {
        int start = 0, more = 0;
        unrolled<END, FROM>([&](auto d) {
            constexpr int D = decltype(d)(), pitch = PITCH[OP * RANK + D];
            start += first<D>() * pitch, more += further<FROM, D>(n) * pitch;
        });
        return start + more;
    }

    template <class Op, int END> static int64 offset(int n, const Args &args, const int (&origin)[RANK]) {
        int64 start = 0, more = 0;
        unrolled<END>([&](auto d) {
            constexpr int D = decltype(d)();
            if constexpr (has(D)) {
                const int64 stride = args.strides[Op::slot][D];
                start += (origin[D] + first<D>()) * stride, more += further<0, D>(n) * stride;
            }
        });
        return start + more;
    }
};

struct Box {
    int origin[RANK], left[RANK];

    // Move to the n-th box along the axes from FROM to END.
    template <int FROM, int END> void move(const Args &args, Index n) {
        unrolled<END, FROM>([&](auto d) {
            constexpr int D = decltype(d)(), side = BOX[D];
            const Index rest = D == END - 1 ? 0 : quotient(n, args.axes[D]);
            origin[D] = (n - rest * Index(args.axes[D].extent)) * side, n = rest;
            left[D] = min(side, int(args.axes[D].valid) - origin[D]);
        });
    }
};

using Work = Cover<INPUTS>;
constexpr int RESULTS = Work::count(0, KEPT), TERMS = Work::count(KEPT, RANK);

// An operand's part of a box, on its way through registers to shared memory.
template <class Op, int ROW> struct Input {
    using Load = Cover<Op::present ? ROW : 0>;
    static constexpr int COUNT = Op::present ? Load::count(0, RANK) : 0;
    static constexpr int BASE = START[Op::present ? ROW : 0];
    static constexpr bool varies(int d = KEPT) { return d < RANK && (Load::has(d) || varies(d + 1)); }
    // Whether it only scales the sums.
    static constexpr bool IS_LATE = ROW == 2 && !varies();
    typename Op::Type held[COUNT + !COUNT];

    void fetch(const Args &args, const Box &box) {
        const auto data = reinterpret_cast<const typename Op::Type *>(args.data[Op::slot]);
#pragma unroll
        for (int n = 0; n < COUNT; ++n)
            if (Load::is_busy() && Load::template is_inside<0, RANK>(n, box.left))
                held[n] = data[Load::template offset<Op, RANK>(n, args, box.origin)];
    }

    void put(Math *shared, const Box &box) const {
#pragma unroll
        for (int n = 0; n < COUNT; ++n)
            if (Load::is_busy() && Load::template is_inside<0, RANK>(n, box.left))
                shared[BASE + Load::template place<Op::present ? ROW : 0, 0, RANK>(n)] =
                    value_of<Op, Math>(held[n]);
    }

    static Math at(const Math *shared, int result, int term) {
        return shared[BASE + Work::place<ROW, 0, KEPT>(result) + Work::place<ROW, KEPT, RANK>(term)];
    }
};

using First = Input<A, 0>;
using Second = Input<B, 1>;
using Third = Input<C, 2>;

template <class Op> Math times(Math x, const Math *shared, int result, int term) {
    if constexpr (Op::present) return x * Input<Op, same<Op, B> ? 1 : 2>::at(shared, result, term);
    else return x;
}

inline void add_terms(Math (&sums)[RESULTS], const Math *shared, const Box &box) {
#pragma unroll
    for (int term = 0; term < TERMS; ++term) {
        if (!Work::is_inside<KEPT, RANK>(term, box.left)) continue;
#pragma unroll
        for (int n = 0; n < RESULTS; ++n) {
            Math x = First::at(shared, n, term);
            if constexpr (!Third::IS_LATE) x = times<C>(x, shared, n, term);
            if constexpr (KEPT == RANK) sums[n] = times<B>(x, shared, n, term);
            else if constexpr (B::present) multiply_add(sums[n], x, Input<B, B::present>::at(shared, n, term));
            else sums[n] = sums[n] + x;
        }
    }
}

// Where threads share the terms, those of one result are OWNERS apart. The first gets the total.
inline void join(Math (&sums)[RESULTS], Math *shared) {
    constexpr int BUSY = Work::threads(), SHARERS = Work::threads(KEPT), OWNERS = BUSY / SHARERS;
    if constexpr (SHARERS > 1) {
#pragma unroll
        for (int n = 0; n < RESULTS; ++n) {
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
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENTS)
    blasplan_boxes(const __grid_constant__ Args args) {
    __shared__ Math shared[ELEMENTS];
    First a;
    Second b;
    Third c;
    Box box;
    box.move<0, KEPT>(args, blockIdx.x);
    Index round = LOOPS ? box.origin[KEPT - 1] : 0;
    box.move<KEPT, RANK>(args, round);
    wait_for_turn();
    a.fetch(args, box), b.fetch(args, box), c.fetch(args, box);

    Math sums[RESULTS] = {};
    while (true) {
        a.put(shared, box), b.put(shared, box), c.put(shared, box);
        __syncthreads();
        const Box arrived = box;
        round += Index(args.axes[KEPT - 1].extent);
        const bool has_more = LOOPS && round < Index(args.terms);
        if (has_more) {
            box.move<KEPT, RANK>(args, round);
            a.fetch(args, box), b.fetch(args, box), c.fetch(args, box);
        }
        if (Work::is_busy()) add_terms(sums, shared, arrived);
        if (!has_more) break;
        __syncthreads();
    }
    if constexpr (Third::IS_LATE) {
#pragma unroll
        for (int n = 0; n < RESULTS; ++n) sums[n] = times<C>(sums[n], shared, n, 0);
    }
    join(sums, shared);

    if (threadIdx.x >= Work::threads() / Work::threads(KEPT)) return;
    const auto out = reinterpret_cast<OUT::Type *>(args.data[OUT::slot]);
#pragma unroll
    for (int n = 0; n < RESULTS; ++n)
        if (Work::is_inside<0, KEPT>(n, box.left))
            out[Work::offset<OUT, KEPT>(n, args, box.origin)] = convert<OUT::Type>(flip<OUT>(sums[n]));
}
