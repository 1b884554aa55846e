// The scheduler for a list of products. Their table is part of the kernel's parameter, so no copy
// precedes the launch, and a captured graph has its own.

#pragma once

#include "gemm/gemm.cuh"

namespace blasplan {

// _lists.pyx writes what follows `Args`. Of those, only the scalars are the same for all products.
template <class Args, int CAPACITY, int MATRICES> struct ListArguments : Args {
    static constexpr int capacity = CAPACITY;
    uint32 ends[CAPACITY]; // the running count of tiles; past the last entry it stays the total
    struct Entry {
        uint32 m, n, k, first_tile;
        struct Matrix {
            char *first;
            int strides[2];
        } matrices[MATRICES];
    } entries[CAPACITY];
};

template <class Base, class List, class A, class B, class Out, class C>
struct ListScheduler : Base {
    using Args = Base::Args;
    using Work = Base::Work;
    using Entry = List::Entry;
    static constexpr TileShape T = Base::TILE;

    static const Entry &owner(const List &list, uint32 tile) {
        uint32 before = 0;
#pragma unroll
        for (uint32 count = List::capacity; count > 1; count -= count / 2)
            if (list.ends[before + count / 2 - 1] <= tile) before += count / 2;
        return list.entries[before];
    }

    template <class X> static void place(Args &args, const Entry::Matrix &x, int row, int column) {
        args.data[X::slot] = x.first;
#pragma unroll
        for (int64 &stride : args.strides[X::slot]) stride = 0;
        args.strides[X::slot][row] = x.strides[0], args.strides[X::slot][column] = x.strides[1];
    }

    // The entries come longest first. Blocks take tiles in rising and falling order by turns, so
    // that each gets about the same work.
    static void each_tile(const Args &common, auto visit) {
        const List &list = static_cast<const List &>(common);
        uint32 turn = blockIdx.x;
        for (uint32 round = 0; round + turn < list.ends[List::capacity - 1];
             round += gridDim.x, turn = gridDim.x - 1 - turn) {
            const Entry &entry = owner(list, round + turn);
            Args args = common;
            place<A>(args, entry.matrices[0], 0, Args::K);
            place<B>(args, entry.matrices[1], Args::K, 1);
            place<Out>(args, entry.matrices[2], 0, 1);
            if constexpr (C::present) place<C>(args, entry.matrices[3], 0, 1);
            args.axes[0].valid = entry.m, args.axes[1].valid = args.columns = entry.n;
            args.k = entry.k;

            const uint32 tile = round + turn - entry.first_tile, across = (entry.n + T.n - 1) / T.n;
            const uint32 top = tile / across * T.m, left = tile % across * T.n;
            Work work{};
            work.corner.index[0] = top, work.corner.index[1] = left;
            work.rows = min(entry.m - top, T.m), work.columns = min(entry.n - left, T.n);
            work.end = entry.k, work.last = (entry.k + T.k - 1) / T.k;
            visit(args, work);
        }
    }
};

// No operand of a list is loaded by TMA, which would need a tensor map for each.
template <GemmConfig C, class Mainloop, class Epilogue, class Args, int CAPACITY, int MATRICES>
void gemm_list(const ListArguments<Args, CAPACITY, MATRICES> &list) {
    const TensorMap none{};
    gemm<C, Mainloop, Epilogue>(static_cast<const Args &>(list), none, none);
}

} // namespace blasplan
