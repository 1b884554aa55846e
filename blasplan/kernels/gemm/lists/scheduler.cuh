// The scheduler for a list of products. Their table is part of the kernel's parameter, so no copy
// precedes the launch, and a captured graph has its own.

#pragma once

#include "gemm/gemm.cuh"

namespace blasplan {

// The kernel's parameter. _lists.pyx writes what follows `common`.
template <class Args, int CAPACITY, int MATRICES> struct ListTable {
    Args common;           // of which only alpha and beta count, as numbers or as arrays
    uint32 ends[CAPACITY]; // the running count of tiles; past the last entry it stays the total
    struct Entry {
        uint32 m, n, k, first_tile;
        struct Matrix {
            char *first;
            int strides[2];
        } matrices[MATRICES]; // a, b, out and c
    } entries[CAPACITY];

    uint32 tiles() const { return ends[CAPACITY - 1]; }

    const Entry &owner(uint32 tile) const {
        uint32 before = 0;
#pragma unroll
        for (uint32 count = CAPACITY; count > 1; count -= count / 2)
            if (ends[before + count / 2 - 1] <= tile) before += count / 2;
        return entries[before];
    }
};

// Stands for the `Arguments` of one entry's product. It reads the table where an address or a
// stride is used, so those of the result take no registers during the mainloop.
template <class Table, class A, class B, class Out, class C> struct EntryArguments {
    using Common = decltype(Table::common);
    using Entry = Table::Entry;
    using Index = Common::Index;
    static constexpr int RANK = Common::RANK, K = Common::K;

    static int matrix_in(int slot) {
        if (C::present && slot == C::slot) return 3;
        return slot == A::slot ? 0 : slot == B::slot ? 1 : slot == Out::slot ? 2 : -1;
    }
    struct Data {
        const Common &common;
        const Entry &entry;
        char *operator[](int slot) const {
            return matrix_in(slot) < 0 ? common.data[slot] : entry.matrices[matrix_in(slot)].first;
        }
    };
    struct StridesOfOne {
        const Entry &entry;
        int slot;
        int64 operator[](int axis) const {
            const int row = slot == B::slot ? K : 0, column = slot == A::slot ? K : 1;
            if (matrix_in(slot) < 0 || (axis != row && axis != column)) return 0;
            return entry.matrices[matrix_in(slot)].strides[axis == column];
        }
    };
    struct Strides {
        const Entry &entry;
        StridesOfOne operator[](int slot) const { return {entry, slot}; }
    };

    const Table &table;
    const double (&scalars)[3][2] = table.common.scalars;
    const Axis (&axes)[RANK] = table.common.axes; // for groups and stacks, which a list never has
    const Data data;
    const Strides strides;
    const uint32 &columns;

    EntryArguments(const Table &table, const Entry &entry)
        : table(table), data{table.common, entry}, strides{entry}, columns(entry.n) {}
};

template <class Base> struct ListScheduler : Base {
    using Args = Base::Args;
    using Work = Base::Work;
    static constexpr TileShape T = Base::TILE;

    // The entries come longest first. Blocks take tiles in rising and falling order by turns, so
    // that each gets about the same work.
    static void each_tile(const Args &any, auto visit) {
        for (uint32 round = 0;; ++round) {
            const uint32 turn = round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
            const uint32 number = round * gridDim.x + turn;
            if (number >= any.table.tiles()) break;
            const auto &entry = any.table.owner(number);
            const uint32 tile = number - entry.first_tile, across = (entry.n + T.n - 1) / T.n;
            const uint32 top = tile / across * T.m, left = tile % across * T.n;
            Work work{};
            work.corner.index[0] = top, work.corner.index[1] = left;
            work.rows = min(entry.m - top, T.m), work.columns = min(entry.n - left, T.n);
            work.end = entry.k, work.last = (entry.k + T.k - 1) / T.k;
            visit(Args(any.table, entry), work);
        }
    }
};

// No operand of a list is loaded by TMA, which would need a tensor map for each.
template <GemmConfig C, class Mainloop, class Epilogue> void gemm_list(const auto &table) {
    const typename Mainloop::Scheduler::Args any(table, table.entries[0]);
    const TensorMap none{};
    gemm<C, Mainloop, Epilogue>(any, none, none);
}

} // namespace blasplan
