// How a block's threads cover a box, which has some indices of every axis.

#pragma once

#include "common/access.cuh"

namespace blasplan {

// Along each axis there are SPREAD threads, DIVISOR apart, and each takes every SPREAD-th index.
// PITCH is the operand's stride in shared memory, where it begins at START. So after its first,
// each of a thread's places there is a constant further on. The cover in which the threads multiply
// has every axis.
template <class Sides, class IsEven, class Spread, class Divisor, class Pitch, int START>
struct Cover {
    static constexpr int RANK = sizeof(Sides::at) / sizeof(int);
    using Side = Sides;

    static constexpr bool has(int d) { return Pitch::at[d]; }
    static constexpr int own(int d) { return has(d) ? (Sides::at[d] - 1) / Spread::at[d] + 1 : 1; }
    static constexpr int count(int first, int end) {
        return first == end ? 1 : own(first) * count(first + 1, end);
    }
    static constexpr int threads(int d = 0) {
        return d == RANK ? 1 : Spread::at[d] * threads(d + 1);
    }
    static constexpr int pitch(int d) { return Pitch::at[d]; }
    static constexpr int start() { return START; }

    static bool is_busy() {
        constexpr int busy = threads();
        return busy == THREADS || threadIdx.x < busy;
    }

    template <int D> static int first() {
        constexpr int divisor = Divisor::at[D], spread = Spread::at[D];
        return threadIdx.x / divisor % spread;
    }

    // How far the thread's n-th index lies past its first, counting through the axes from FROM on.
    template <int FROM, int D> static int further(int n) {
        constexpr int below = count(FROM, D), each = own(D), spread = Spread::at[D];
        return n / below % each * spread;
    }

    template <int FROM, int END> static bool is_inside(int n, const int (&left)[RANK]) {
        bool inside = true;
        unrolled<END, FROM>([&]<int D>(Int<D>) {
            constexpr int side = Sides::at[D], is_even = IsEven::at[D];
            if constexpr (has(D) && (!is_even || side % Spread::at[D]))
                inside &= first<D>() < (is_even ? side : left[D]) - further<FROM, D>(n);
        });
        return inside;
    }

    // In the part of shared memory that belongs to the operand with the cover Of.
    template <class Of, int FROM, int END> static int place(int n) {
        int start = 0, more = 0;
        unrolled<END, FROM>([&]<int D>(Int<D>) {
            constexpr int pitch = Of::pitch(D);
            start += first<D>() * pitch, more += further<FROM, D>(n) * pitch;
        });
        return start + more;
    }

    template <class A, int END>
    static int64 offset(int n, const auto &args, const int (&origin)[RANK]) {
        int64 start = 0, more = 0;
        unrolled<END>([&]<int D>(Int<D>) {
            if constexpr (has(D)) {
                const int64 stride = A::stride(args, D);
                start += (origin[D] + first<D>()) * stride, more += further<0, D>(n) * stride;
            }
        });
        return start + more;
    }

    // The same element, as an epilogue finds it.
    template <int END, class Args>
    static Place<Args, 0> alone(int n, const int (&origin)[RANK]) {
        Place<Args, 0> at = {};
        unrolled<END>([&]<int D>(Int<D>) {
            at.index[D] = origin[D] + first<D>() + further<0, D>(n);
        });
        at.gap = 1, at.end = at.index[0] + 1;
        return at;
    }
};

template <class Sides, class Args> struct Box {
    int origin[Args::RANK], left[Args::RANK];

    // Move to the n-th box along the axes from FROM to END.
    template <int FROM, int END> void move(const Args &args, Args::Index n) {
        using Index = Args::Index;
        unrolled<END, FROM>([&]<int D>(Int<D>) {
            constexpr int side = Sides::at[D];
            const Index rest = D == END - 1 ? 0 : args.quotient(n, D);
            origin[D] = (n - rest * Index(args.axes[D].extent)) * side, n = rest;
            left[D] = min(side, int(args.axes[D].valid) - origin[D]);
        });
    }
};

} // namespace blasplan
