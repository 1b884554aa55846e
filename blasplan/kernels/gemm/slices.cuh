// How a warp's part of a tile is cut into slices, and where a lane's results lie in them.
//
// Lane 4g + t of an accumulator has rows g and g + 8, and columns 2t and 2t + 1 of every 8. A
// mainloop may compute the transpose, so that those are the result's columns and rows.

#pragma once

#include "common/warp.cuh"
#include "gemm/scheduler.cuh"

namespace blasplan {

// A MIRROR is the transpose of the tile, and lies below the diagonal.
template <class Mainloop, class Math, bool IS_MIRROR> struct Slices {
    using Scheduler = Mainloop::Scheduler;
    using Args = Scheduler::Args;
    static constexpr bool IS_TRANSPOSED = Mainloop::IS_TRANSPOSED != IS_MIRROR;
    static constexpr bool IS_GATED = Scheduler::TILE.is_gated;
    static constexpr bool IS_TRIANGULAR = Scheduler::CONFIG.symmetry != ASYMMETRIC;
    static constexpr int TILE_M = IS_MIRROR ? Scheduler::TILE.n : Scheduler::TILE.m;

    // A slice of the result. A lane has CHUNKS of it, each of V even and V odd elements 8 apart.
    static constexpr int MOST = 32 / sizeof(Math); // values at a time
    static constexpr int V = !IS_TRANSPOSED ? MOST >> (Scheduler::COLUMNS % (8 * MOST) != 0)
                             : TILE_M % 16  ? 1
                             : TILE_M % 32  ? 2
                                            : MOST / 2;
    static constexpr int ROWS = IS_TRANSPOSED ? 8 * V : 8;
    static constexpr int COLUMNS = IS_TRANSPOSED ? 16 >> IS_GATED : Scheduler::COLUMNS;
    static constexpr int SLICES = ((IS_TRANSPOSED ? TILE_M : 16) + ROWS - 1) / ROWS;
    static constexpr int CHUNKS = COLUMNS / (IS_TRANSPOSED ? 8 : 8 * V);

    static int row_of(int j, int odd) {
        return IS_TRANSPOSED ? 8 * j + lane() % 4 * 2 + odd : lane() / 4;
    }
    static int column_of(int chunk, int j, int odd) {
        return IS_TRANSPOSED ? 8 * chunk + lane() / 4 : 8 * (V * chunk + j) + lane() % 4 * 2 + odd;
    }
    static constexpr int register_of(int slice, int chunk, int j, int odd, int half) {
        if (IS_TRANSPOSED) // a last slice may reach past the tile, where nothing is stored
            return (slice * ROWS + 8 * j) % TILE_M / 2 + 2 * (chunk + half) + odd;
        return 4 * (V * chunk + j) + 2 * slice + odd + half * COLUMNS / 2;
    }

    struct Slice {
        Place<Args, !IS_TRANSPOSED> corner;
        int rows, columns; // from there to the end of the tile
        bool is_unowned, is_mirrored;

        // If it is mirrored, each store has one side of the diagonal.
        int diagonal() const { return int(corner.index[0] - corner.index[1]); }
        bool has(int row, int column) const {
            const bool is_below = column - row < diagonal();
            return row < rows & column < columns & (!is_mirrored | is_below == IS_MIRROR);
        }
        // The columns that a row has.
        int cut(int row) const { return min(max(diagonal() + row, 0), columns); }
        int left(int row) const { return is_mirrored && !IS_MIRROR ? cut(row) : 0; }
        int right(int row) const { return IS_MIRROR ? cut(row) : columns; }

        // A lane asks from its first element, or each of its places would keep a register.
        Slice from(int row, int column) const {
            Slice rest = *this;
            rest.corner.index[0] += row, rest.corner.index[1] += column;
            return rest.rows -= row, rest.columns -= column, rest;
        }
    };

    template <class A> static int64 column_stride(const Args &args) {
        return A::mode == VECTOR ? 1 : A::stride(args, 1);
    }
    template <class A> static A::Type *first_of(const Args &args, const Slice &slice) {
        const auto &index = slice.corner.index;
        return A::data(args) + offset_of<A, 2>(args, slice.corner) + index[0] * A::stride(args, 0) +
               index[1] * column_stride<A>(args);
    }
};

} // namespace blasplan
