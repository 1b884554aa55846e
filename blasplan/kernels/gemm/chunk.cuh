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
    const InGroups<Place<Args, COLUMN_AXIS>> &corner; // of the tile
    int top, left;                                    // of the lane's first element, from there
    int rows, columns;                                // of the tile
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

    // The lane's element j of the row that begins at `start`.
    template <class A, class W> W element(int64 start, int j, bool is_wanted = true) const {
        const int64 stride = A::mode == STRIDED ? A::stride(args, COLUMN_AXIS) : A::mode == STRIPED;
        if (!is_wanted || !(A::mode == BROADCAST || has_column(j))) return W(0);
        if constexpr (A::mode == STRIPED && A::bits <= 32 && 4 * A::align == A::bits && !IS_CUT) {
            const auto *first = A::data(args) + start + column(j & ~1);
            const auto both = *reinterpret_cast<const Unsigned<A::align> *>(first);
            const Unsigned<A::bits / 8> word = both >> j % 2 * A::bits;
            typename A::Type own;
            return memcpy(&own, &word, sizeof(own)), value_of<A, W>(own);
        } else {
            return read<A, W>(args, start + column(j) * stride);
        }
    }

    // Of a narrow matrix. Row j is the one that meets the lane's column j.
    template <class A> auto rows_of() const {
        return [this, start = start_of<A>(0)]<class W, int WIDTH>(W(&row)[WIDTH], int j) {
            if constexpr (A::mode == STRIPED) {
#pragma unroll
                for (int w = 0; w < WIDTH; ++w)
                    row[w] = element<A, W>(start + w * A::stride(args, Args::K), j);
            } else {
                const int64 offset = start + column(j) * A::stride(args, COLUMN_AXIS);
                read_row<A>(row, args, offset, has_column(j));
            }
        };
    }

    template <class A, class W> void load(W (&values)[2 * V], bool is_wanted) const {
        const int64 upper = start_of<A>(0), lower = is_among<A>(ByColumn()) ? 0 : start_of<A>(1);
#pragma unroll
        for (int j = 0; j < V; ++j) {
            const W first = element<A, W>(upper, j, is_wanted);
            values[j] = first;
            values[V + j] = is_among<A>(ByColumn()) ? first : element<A, W>(lower, j, is_wanted);
        }
    }
};

template <class Epilogue, class Held, class Args, class At, class Chunk>
struct ChunkIo : Io<Epilogue, Held, false, Args, At> {
    const Chunk &chunk;

    template <class A> void load(A, auto &values, bool is_wanted = true) const {
        chunk.template load<A>(values, is_wanted);
    }
};

} // namespace blasplan
