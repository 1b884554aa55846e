// The epilogue store. Each warp computes its epilogue in registers, a slice of its part of the tile
// at a time, and waits for no other warp.
//
// Lane 4g + t of an accumulator has rows g and g + 8, and columns 2t and 2t + 1 of every 8. A
// mainloop may compute the transpose, so that those are the result's columns and rows.

#pragma once

#include "common/epilogue.cuh"
#include "common/pairs.cuh"
#include "common/warp.cuh"

namespace blasplan {

// With branches, each store would wait for its own load from shared memory.
template <bool STREAMS> void store_if(bool does, uint16 *target, uint4 x) {
#define STORE(how)                                                                                 \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global" how                          \
                 ".v4.u32 [%1], {%2, %3, %4, %5}; }" ::"r"(uint32(does)),                          \
                 "l"(target), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w))
    if constexpr (STREAMS) STORE(".cs");
    else STORE("");
}
inline void store_if(bool does, uint16 *target, uint16 x) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u16 [%1], %2; }" ::"r"(uint32(does)),
        "l"(target), "h"(x));
}

// Neighbours, with one instruction.
template <class T> void store_whole(void *target, T first, auto... more) {
    const T all[] = {first, more...};
    Either<sizeof(all) == 16, uint4, Unsigned<sizeof(all)>> word;
    memcpy(&word, all, sizeof(all));
    *reinterpret_cast<decltype(word) *>(target) = word;
}

struct StoreConfig {
    bool is_long;   // then its epilogue is in the code only once, which keeps that in registers
    int bits;     // of the outputs that it may stage in shared memory
};

// A MIRROR stores the transpose of the tile, below the diagonal.
template <class Mainloop, class Epilogue, StoreConfig C, bool IS_MIRROR = false> struct Store {
    using Scheduler = Mainloop::Scheduler;
    using Args = Scheduler::Args;
    using Sum = Mainloop::Sum;
    using Math = Epilogue::Math;
    using Accumulator = PartOf<Sum>[Mainloop::ACCUMULATORS];
    using Mirror = Store<Mainloop, Epilogue, C, true>;
    static constexpr bool IS_TRANSPOSED = Mainloop::IS_TRANSPOSED != IS_MIRROR;
    static constexpr bool IS_GATED = Scheduler::TILE.is_gated, IS_LONG = C.is_long;
    static constexpr bool IS_TRIANGULAR = Scheduler::CONFIG.symmetry != ASYMMETRIC;
    static constexpr int TILE_M = IS_MIRROR ? Scheduler::TILE.n : Scheduler::TILE.m;

    // A slice of the result. A lane has CHUNKS of it, each of V even and V odd elements 8 apart.
    static constexpr int MOST = 32 / sizeof(Math); // values at a time
    static constexpr int V = !IS_TRANSPOSED ? MOST : TILE_M < 32 ? TILE_M / 8 : MOST / 2;
    static constexpr int ROWS = IS_TRANSPOSED ? 8 * V : 8;
    static constexpr int COLUMNS = IS_TRANSPOSED ? 16 >> IS_GATED : Scheduler::COLUMNS;
    static constexpr int SLICES = (IS_TRANSPOSED ? TILE_M : 16) / ROWS;
    static constexpr int CHUNKS = COLUMNS / (IS_TRANSPOSED ? 8 : 8 * V);

    static int row_of(int j, int odd) {
        return IS_TRANSPOSED ? 8 * j + lane() % 4 * 2 + odd : lane() / 4;
    }
    static int column_of(int chunk, int j, int odd) {
        return IS_TRANSPOSED ? 8 * chunk + lane() / 4 : 8 * (V * chunk + j) + lane() % 4 * 2 + odd;
    }
    static constexpr int register_of(int slice, int chunk, int j, int odd, int half) {
        if (IS_TRANSPOSED) return slice * ROWS / 2 + 4 * j + 2 * (chunk + half) + odd;
        return 4 * (V * chunk + j) + 2 * slice + odd + half * COLUMNS / 2;
    }
    static Sum sum_at(const Accumulator &accumulator, int i) {
        if constexpr (is_complex<Sum>)
            return {accumulator[i], accumulator[i + Mainloop::ACCUMULATORS / 2]};
        else return accumulator[i];
    }

    // 16-bit rows go through shared memory, to leave in aligned pieces of 16 bytes. Each lies there
    // as far past a boundary as it will in the result. Staged rows are odd multiples of 16 bytes
    // long, so eight of them lie in different banks.
    template <class A>
    static constexpr bool IS_STAGED = C.bits == 16 && A::bits == 16 && A::mode == VECTOR &&
                                      (!IS_TRANSPOSED || (A::align == 16 && ROWS == 32));
    using Staging = uint16[ROWS][COLUMNS + 8 | 8];
    // Wider ones do if two neighbours are not aligned, to leave 128 bytes of a row at a time.
    template <class A>
    static constexpr bool IS_COALESCED = C.bits > 16 && A::bits == C.bits && A::mode == VECTOR &&
                                         8 * A::align == A::bits && A::bits < 128 && !IS_TRANSPOSED;
    static constexpr int WARP_BYTES = C.bits > 16                    ? 8 * (128 + 16)
                                      : IS_TRANSPOSED && ROWS < 32 ? 0
                                                                   : sizeof(Staging);

    struct Slice {
        Place<Args, !IS_TRANSPOSED> corner;
        int rows, columns; // from there to the end of the tile
        bool is_unowned, is_mirrored;

        // The columns that a row has. If it is mirrored, each store has one side of the diagonal.
        int diagonal(int row) const {
            return min(max(int(corner.index[0] - corner.index[1]) + row, 0), columns);
        }
        int left(int row) const { return is_mirrored && !IS_MIRROR ? diagonal(row) : 0; }
        int right(int row) const { return IS_MIRROR ? diagonal(row) : columns; }
        bool has(int row, int column) const {
            return row < rows & column < right(row) & (!IS_TRIANGULAR || column >= left(row));
        }
    };

    // One row of a slice, counted from the boundary before it.
    template <class A> struct Row {
        uint16 *origin;
        uint32 skew, start, end;

        Row(const Args &args, const Slice &slice, int row) {
            uint16 *first = reinterpret_cast<uint16 *>(first_of<A>(args, slice)) +
                            row * A::stride(args, 0);
            skew = A::align == 16 ? 0 : uint64(first) / 2 % 8;
            origin = first - skew, start = skew + slice.left(row);
            end = skew + (row < slice.rows ? slice.right(row) : 0);
        }
        // The elements that make whole pieces.
        uint32 first() const { return IS_TRIANGULAR ? (start + 7) / 8 * 8 : start ? 8 : 0; }
        uint32 last() const { return max(end / 8 * 8, first()); }
    };

    template <class A> static int64 column_stride(const Args &args) {
        return A::mode == VECTOR ? 1 : A::stride(args, 1);
    }
    template <class A> static A::Type *first_of(const Args &args, const Slice &slice) {
        const auto &index = slice.corner.index;
        return A::data(args) + offset_of<A, 2>(args, slice.corner) + index[0] * A::stride(args, 0) +
               index[1] * column_stride<A>(args);
    }

    // The values of one output for a chunk: the even elements, and the odd ones.
    template <class A>
    static void evaluate(Math (&y)[2][V], const Accumulator &accumulator, int number, int chunk,
                         const Args &args, const Slice &slice, auto &amax) {
        Math x[2][1 + IS_GATED][V];
        unrolled<SLICES * CHUNKS>([&](auto n) { // registers have no run-time index
            if (number != n / CHUNKS || chunk != n % CHUNKS) return;
#pragma unroll
            for (int i = 0; i < 2 * V << IS_GATED; ++i) {
                const int odd = i % 2, j = i / 2 % V, half = i / 2 / V;
                const int own = register_of(n / CHUNKS, n % CHUNKS, j, odd, half);
                x[odd][half][j] = convert<Math>(sum_at(accumulator, own));
            }
        });
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
            const int row = row_of(0, odd), column = column_of(chunk, 0, odd);
            const bool exists = IS_TRANSPOSED ? column < slice.columns : row < slice.rows;
            auto at = slice.corner;
            at.end = IS_TRANSPOSED ? at.index[0] + slice.rows : args.columns;
            at.end = exists && !slice.is_unowned ? at.end : 0;
            at.index[0] += row, at.index[1] += column, at.gap = 8;
            compute<Epilogue, A>(y[odd], x[odd][0], x[odd][IS_GATED], args, at, amax);
#pragma unroll
            for (int j = 0; j < V; ++j) y[odd][j] = slice.is_unowned ? Math(0) : y[odd][j];
        }
    }

    template <class A>
    static void stage(Staging &staging, const float (&y)[2][V], int chunk, uint32 skew) {
#pragma unroll
        for (int j = 0; j < V; ++j) {
            const uint32 two = Pair<typename A::Type>::of(flip<A>(y[0][j]), flip<A>(y[1][j]));
            uint16 *even = &staging[row_of(j, 0)][skew + column_of(chunk, j, 0)];
            uint16 *odd = &staging[row_of(j, 1)][skew + column_of(chunk, j, 1)];
            if constexpr (!IS_TRANSPOSED && A::align == 16) *reinterpret_cast<uint32 *>(even) = two;
            else *even = two, *odd = two >> 16;
        }
    }

    template <class A> static void flush(Staging &staging, const Args &args, const Slice &slice) {
        // A matrix for each group is large beside its operands, so the cache need not keep it.
        constexpr bool streams = Scheduler::CONFIG.ragged == GROUPS_ALONG_K;
        constexpr int pieces = COLUMNS / 8;
#pragma unroll
        for (int round = 0; round < ROWS * pieces / 32; ++round) {
            const uint32 number = round * 32 / pieces + lane() / pieces;
            const Row<A> row(args, slice, number);
            const uint32 at = (row.skew ? 8 : 0) + lane() % pieces * 8;
            const uint4 piece = *reinterpret_cast<const uint4 *>(&staging[number][at]);
            store_if<streams>(at >= row.first() && at < row.last(), row.origin + at, piece);
        }
        const bool is_cut = slice.left(ROWS - 1) || slice.right(0) < slice.columns;
        if (A::align == 16 && slice.columns % 8 == 0 && !is_cut) return;
        repeat<ROWS / 2, !IS_TRANSPOSED>([&](int round) { // eight lanes for each end of a row
            const uint32 number = 2 * round + lane() / 16;
            const Row<A> row(args, slice, number);
            const uint32 at = lane() % 8 + (lane() & 8 ? row.last() : row.start / 8 * 8);
            const bool is_loose = lane() & 8 || at < row.first();
            store_if(is_loose && at >= row.start && at < row.end, row.origin + at,
                     staging[number][IS_TRIANGULAR ? min(at, COLUMNS + 7) : at]);
        });
    }

    template <class A>
    static void coalesce(char *buffer, const Math (&y)[2][V], int chunk, const Args &args,
                         const Slice &slice) {
        using T = Unsigned<A::bits / 8>;
        constexpr int RUN = 128 / sizeof(T), BLOCKS = RUN / 8 < V ? RUN / 8 : V,
                      TOGETHER = 32 / RUN;
        auto &rows = *reinterpret_cast<T(*)[8][RUN + 16 / sizeof(T)]>(buffer);
        const int top = lane() / RUN, own = lane() % RUN;
#pragma unroll
        for (int first = 0; first < V; first += BLOCKS) {
#pragma unroll
            for (int j = first; j < first + BLOCKS; ++j)
                store_whole(&rows[lane() / 4][8 * (j - first) + lane() % 4 * 2],
                            element_of<A>(y[0][j]), element_of<A>(y[1][j]));
            __syncwarp();
            const int column = 8 * (V * chunk + first) + own;
            T *target =
                reinterpret_cast<T *>(first_of<A>(args, slice)) + top * A::stride(args, 0) + column;
#pragma unroll
            for (int row = 0; row < 8; row += TOGETHER) {
                const T x = rows[top + row][own];
                if (own < 8 * BLOCKS & slice.has(top + row, column))
                    target[row * A::stride(args, 0)] = x;
            }
            __syncwarp();
        }
    }

    // Any other output goes straight from the registers, two neighbours at a time if it can.
    template <class A>
    static void scatter(const Math (&y)[2][V], int chunk, const Args &args, const Slice &slice) {
        constexpr int size = A::bits / 8, align = A::mode == VECTOR ? A::align : 1;
        const auto first = first_of<A>(args, slice) + row_of(0, 0) * A::stride(args, 0) +
                           column_of(chunk, 0, 0) * column_stride<A>(args);
        const int64 stride = IS_TRANSPOSED ? A::stride(args, 0) : column_stride<A>(args);
        if constexpr (!IS_TRANSPOSED && align >= 2 * size) {
            if (slice.columns >= 8 * V * (chunk + 1) && !slice.left(ROWS - 1)) {
                if (row_of(0, 0) >= slice.rows) return;
#pragma unroll
                for (int j = 0; j < V; ++j)
                    store_whole(first + 8 * j, element_of<A>(y[0][j]), element_of<A>(y[1][j]));
                return;
            }
        }
        // Counted from the lane's first element, or each place would keep a register throughout.
        const int row = row_of(0, 0), column = column_of(0, 0, 0);
        const int left = slice.left(row) - column, right = slice.right(row) - column;
#pragma unroll
        for (int i = 0; i < 2 * V; ++i) {
            const int j = i / 2, odd = i % 2, further = 8 * (V * chunk + j) + odd;
            if (IS_TRANSPOSED
                    ? !slice.has(row_of(j, odd), column_of(chunk, j, odd))
                    : row >= slice.rows || further >= right || IS_TRIANGULAR && further < left)
                continue;
            if constexpr (align >= size)
                store_whole(first + (8 * j + odd) * stride, element_of<A>(y[odd][j]));
            else first[(8 * j + odd) * stride] = element_of<A>(y[odd][j]);
        }
    }

    static void run(const Accumulator &accumulator, const Args &args, const auto &tile,
                    uint32 warp, char *buffer, auto &amax) {
        const auto work = Scheduler::CONFIG.is_stacked ? tile.of_matrix(warp / 4, args) : tile;
        const int left = IS_TRANSPOSED ? warp * COLUMNS : 0;
        if (IS_TRANSPOSED && left >= work.columns) return;
        Staging &staging = *reinterpret_cast<Staging *>(buffer);
        repeat<SLICES, !IS_TRANSPOSED && !IS_LONG>([&](int number) {
            const int top = (IS_TRANSPOSED ? 0 : 16 * warp % Scheduler::ROWS) + number * ROWS;
            if (top >= work.rows) return;
            Slice slice{{}, int(work.rows) - top, min(int(work.columns) - left, COLUMNS),
                        Scheduler::CONFIG.ragged == GROUPS_ALONG_M && work.is_unowned,
                        IS_TRIANGULAR && work.is_mirrored};
            memcpy(slice.corner.index, work.corner.index, sizeof(work.corner.index));
            slice.corner.index[0] += top, slice.corner.index[1] += left;

            // The result comes last, as it may overwrite `c`.
            Epilogue::Outputs::each([&]<class A>(A) {
                const uint32 skew = IS_STAGED<A> ? Row<A>(args, slice, row_of(0, 0)).skew : 0;
                repeat<CHUNKS, IS_TRANSPOSED || !IS_LONG>([&](int chunk) {
                    Math y[2][V];
                    evaluate<A>(y, accumulator, number, chunk, args, slice, amax);
                    if constexpr (IS_STAGED<A>) stage<A>(staging, y, chunk, skew);
                    else if constexpr (IS_COALESCED<A>) coalesce<A>(buffer, y, chunk, args, slice);
                    else scatter<A>(y, chunk, args, slice);
                });
                if constexpr (IS_STAGED<A>) {
                    __syncwarp();
                    flush<A>(staging, args, slice);
                    __syncwarp();
                }
            });
        });
    }
};

} // namespace blasplan
