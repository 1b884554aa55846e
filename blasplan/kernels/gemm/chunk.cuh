// An epilogue's way to memory, for 16 rows by 32 columns of an accumulator. A lane has 8 columns of
// two rows, which it computes together. "Rows" are N, and "columns" M, if the mainloop is
// transposed.

#pragma once

#include "common/warp.cuh"
#include "reduce/lines.cuh"

namespace blasplan {

using AlongRows = Pattern<8, 4, 8, 2>;

template <class A, class... All> constexpr bool is_among(ArrayList<All...>) {
    return (... || same<A, All>);
}

// Unless it IS_CUT it has all its columns. The arrays `ByColumn` are the same for every row.
template <class Args, int COLUMN_AXIS, class ByColumn, bool IS_CUT> struct Chunk {
    static constexpr int ROW_AXIS = 1 - COLUMN_AXIS, V = AlongRows::V;

    const Args &args;
    const Place<Args, COLUMN_AXIS> &corner; // of the tile
    int top, left;                          // of the lane's first element, from there
    int rows, columns;                      // of the tile
    int number;

    bool has_row(int i) const { return top + 8 * i < rows; }
    bool has_column(int j) const { return !IS_CUT || column(j) < columns - left; }
    int column(int j) const { return 32 * number + AlongRows::offset(j); }

    // A row past the end reads the last again.
    template <class A> int64 start_of(int i) const {
        auto at = corner;
        at.index[COLUMN_AXIS] += left;
        if (is_among<A>(ByColumn())) at.index[ROW_AXIS] = 0;
        else at.index[ROW_AXIS] += min(top + 8 * i, rows - 1);
        return offset_of<A>(args, at);
    }

    template <class A, class W> void load_row(W *values, int64 start) const {
        const int64 stride = A::mode >= STRIPED ? 1 : A::stride(args, COLUMN_AXIS);
        using Two = Vector<typename A::Type, 2, A::align>;
#pragma unroll
        for (int j = 0; j < V; ++j) {
            if constexpr (A::mode == BROADCAST) {
                values[j] = read<A, W>(args, start);
            } else if constexpr (A::mode == STRIPED && A::align == sizeof(Two) && !IS_CUT) {
                const Two two =
                    *reinterpret_cast<const Two *>(A::data(args) + start + column(j & ~1));
                values[j] = value_of<A, W>(two.elements[j % 2]);
            } else {
                values[j] = has_column(j) ? read<A, W>(args, start + column(j) * stride) : W(0);
            }
        }
    }

    // One value for each row and column of the lane, or zeros.
    template <class A, class W> void load(W (&values)[2 * V], bool is_wanted) const {
#pragma unroll
        for (W &x : values) x = W(0);
        if (!is_wanted) return;
        load_row<A>(values, start_of<A>(0));
        if constexpr (is_among<A>(ByColumn())) memcpy(values + V, values, sizeof(values) / 2);
        else load_row<A>(values + V, start_of<A>(1));
    }
};

template <class Epilogue, class Held, class Args, class At, class Chunk>
struct ChunkIo : Io<Epilogue, Held, false, Args, At> {
    const Chunk &chunk;
    bool reads;

    template <class A> void load(A, auto &values, bool is_wanted = true) const {
        chunk.template load<A>(values, reads && is_wanted);
    }
};

} // namespace blasplan
