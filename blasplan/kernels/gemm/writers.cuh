// The ways in which a slice of results gets from a warp's registers to memory.

#pragma once

#include "common/pairs.cuh"
#include "gemm/slices.cuh"

namespace blasplan {

// An aligned value. With branches, each store would wait for its own operands.
template <bool STREAMS = false, class T> void store_if(bool does, void *target, T value) {
    Either<sizeof(T) == 16, uint4, Unsigned<sizeof(T)>> x;
    memcpy(&x, &value, sizeof(T));
#define STORE(how, operands, ...)                                                                  \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global" how " [%1], " operands       \
                 "; }" ::"r"(uint32(does)),                                                        \
                 "l"(target), __VA_ARGS__)
#define STORE_FOUR(how) STORE(how, "{%2, %3, %4, %5}", "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w))
    if constexpr (sizeof(T) == 1) STORE(".u8", "%2", "h"(uint16(x)));
    else if constexpr (sizeof(T) == 2) STORE(".u16", "%2", "h"(x));
    else if constexpr (sizeof(T) == 4) STORE(".u32", "%2", "r"(x));
    else if constexpr (sizeof(T) == 8) STORE(".u64", "%2", "l"(x));
    else if constexpr (STREAMS) STORE_FOUR(".cs.v4.u32");
    else STORE_FOUR(".v4.u32");
}

// Four squares of 8 x 8 elements, each a pair of every lane, to the 32 rows that the lanes name.
inline void store_transposed(void *row, uint32 first, uint32 second, uint32 third, uint32 fourth) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     in_shared(row)),
                 "r"(first), "r"(second), "r"(third), "r"(fourth)
                 : "memory");
}

// Neighbours, with one instruction.
template <class T> void store_whole(void *target, T first, auto... more) {
    const T all[] = {first, more...};
    Either<sizeof(all) == 16, uint4, Unsigned<sizeof(all)>> word;
    memcpy(&word, all, sizeof(all));
    *reinterpret_cast<decltype(word) *>(target) = word;
}

// L is the `Slices`. Outputs of so many BITS may be staged in shared memory, MOST columns at a time.
template <class L, class Math, int BITS, int MOST> struct Writers : L {
    using typename L::Args, typename L::Scheduler, typename L::Slice;
    using L::COLUMNS, L::IS_TRANSPOSED, L::IS_TRIANGULAR, L::ROWS, L::V, L::column_of, L::row_of;

    // 16-bit rows go through shared memory, to leave in aligned pieces of 16 bytes. Each lies there
    // as far past a boundary as it will in the result. Staged rows are odd multiples of 16 bytes
    // long, so eight of them lie in different banks.
    template <class A>
    static constexpr bool IS_STAGED = BITS == 16 && A::bits == 16 && A::mode == VECTOR &&
                                      (!IS_TRANSPOSED || (A::align == 16 && ROWS == 32));
    static constexpr int WIDTH = COLUMNS < MOST ? COLUMNS : MOST;
    using Staging = uint16[ROWS][WIDTH + 8 | 8];
    // Wider ones do if two neighbours are not aligned, to leave 128 bytes of a row at a time.
    template <class A>
    static constexpr bool IS_COALESCED = BITS > 16 && A::bits == BITS && A::mode == VECTOR &&
                                         8 * A::align == A::bits && A::bits < 128 && !IS_TRANSPOSED;
    static constexpr int WARP_BYTES =
        BITS > 16 ? 8 * (128 + 16) : sizeof(Staging) * (!IS_TRANSPOSED || ROWS == 32);

    // One row of a slice, counted from the boundary before it.
    template <class A> struct Row {
        uint16 *origin;
        uint32 skew, start, end;

        Row(const Args &args, const Slice &slice, int row) {
            uint16 *first = reinterpret_cast<uint16 *>(L::template first_of<A>(args, slice)) +
                            row * A::stride(args, 0);
            skew = A::align == 16 ? 0 : uint64(first) / 2 % 8;
            origin = first - skew, start = skew + slice.left(row);
            end = skew + (row < slice.rows ? slice.right(row) : 0);
        }
        // The elements that make whole pieces.
        uint32 first() const { return IS_TRIANGULAR ? (start + 7) / 8 * 8 : start ? 8 : 0; }
        uint32 last() const { return max(end / 8 * 8, first()); }
    };

    template <class A>
    static void stage(Staging &staging, const float (&y)[2][V], int chunk, uint32 skew) {
        const auto pair = [&](int j) {
            return Pair<typename A::Type>::of(flip<A>(y[0][j]), flip<A>(y[1][j]));
        };
        if constexpr (IS_TRANSPOSED && __CUDA_ARCH__ >= 900) {
            store_transposed(&staging[lane()][8 * chunk], pair(0), pair(1), pair(2), pair(3));
        } else {
#pragma unroll
            for (int j = 0; j < V; ++j) {
                const uint32 two = pair(j);
                uint16 *even = &staging[row_of(j, 0)][skew + column_of(chunk, j, 0)];
                uint16 *odd = &staging[row_of(j, 1)][skew + column_of(chunk, j, 1)];
                if constexpr (!IS_TRANSPOSED && A::align == 16)
                    *reinterpret_cast<uint32 *>(even) = two;
                else *even = two, *odd = two >> 16;
            }
        }
    }

    template <class A> static void flush(Staging &staging, const Args &args, const Slice &slice) {
        // A matrix for each group is large beside its operands, so the cache need not keep it.
        constexpr bool streams = Scheduler::CONFIG.ragged == GROUPS_ALONG_K;
        constexpr int pieces = WIDTH / 8;
#pragma unroll
        for (int round = 0; round < ROWS * pieces / 32; ++round) {
            const uint32 own = round * 32 % pieces + lane();
            const uint32 number = round * 32 / pieces + own / pieces;
            const Row<A> row(args, slice, number);
            const uint32 at = (row.skew ? 8 : 0) + own % pieces * 8;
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
                     staging[number][IS_TRIANGULAR ? min(at, WIDTH + 7) : at]);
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
            T *target = reinterpret_cast<T *>(L::template first_of<A>(args, slice)) +
                        top * A::stride(args, 0) + column;
#pragma unroll
            for (int row = 0; row < 8; row += TOGETHER) {
                const bool exists = own < 8 * BLOCKS & slice.from(top, column).has(row, 0);
                store_if(exists, target + row * A::stride(args, 0), rows[top + row][own]);
            }
            __syncwarp();
        }
    }

    // Any other output goes straight from the registers, two neighbours at a time if it can.
    template <class A>
    static void scatter(const Math (&y)[2][V], int chunk, const Args &args, const Slice &slice) {
        constexpr int size = A::bits / 8, align = A::mode == VECTOR ? A::align : 1;
        const auto first = L::template first_of<A>(args, slice) +
                           row_of(0, 0) * A::stride(args, 0) +
                           column_of(chunk, 0, 0) * L::template column_stride<A>(args);
        const int64 stride =
            IS_TRANSPOSED ? A::stride(args, 0) : L::template column_stride<A>(args);
        if constexpr (!IS_TRANSPOSED && align >= 2 * size) {
            if (slice.columns >= 8 * V * (chunk + 1) && !slice.left(ROWS - 1)) {
                if (row_of(0, 0) >= slice.rows) return;
#pragma unroll
                for (int j = 0; j < V; ++j)
                    store_whole(first + 8 * j, element_of<A>(y[0][j]), element_of<A>(y[1][j]));
                return;
            }
        }
        const Slice own = slice.from(row_of(0, 0), column_of(0, 0, 0));
#pragma unroll
        for (int i = 0; i < 2 * V; ++i) {
            const int j = i / 2, odd = i % 2;
            const bool exists = IS_TRANSPOSED ? own.has(8 * j + odd, 8 * chunk)
                                              : own.has(0, 8 * (V * chunk + j) + odd);
            const auto target = first + (8 * j + odd) * stride;
            if constexpr (align >= size || alignof(typename A::Type) == size)
                store_if(exists, target, element_of<A>(y[odd][j]));
            else if (exists) *target = element_of<A>(y[odd][j]);
        }
    }

    // One output's slice. `evaluate` gives the values of a chunk.
    template <class A, bool IS_UNROLLED>
    static void write(char *buffer, const Args &args, const Slice &slice, auto evaluate) {
        Staging &staging = *reinterpret_cast<Staging *>(buffer);
        const uint32 skew = IS_STAGED<A> ? Row<A>(args, slice, row_of(0, 0)).skew : 0;
        constexpr int ROUNDS = IS_STAGED<A> ? COLUMNS / WIDTH : 1, CHUNKS = L::CHUNKS / ROUNDS;
        repeat<ROUNDS, IS_UNROLLED>([&](int round) {
            if (round && round * WIDTH >= slice.columns) return;
            repeat<CHUNKS, IS_UNROLLED>([&](int chunk) {
                Math y[2][V];
                evaluate(y, round * CHUNKS + chunk);
                if constexpr (IS_STAGED<A>) stage<A>(staging, y, chunk, skew);
                else if constexpr (IS_COALESCED<A>) coalesce<A>(buffer, y, chunk, args, slice);
                else scatter<A>(y, chunk, args, slice);
            });
            if constexpr (IS_STAGED<A>) {
                Slice part = slice.from(0, round * WIDTH);
                if constexpr (ROUNDS > 1) part.columns = min(part.columns, WIDTH);
                __syncwarp();
                flush<A>(staging, args, part);
                __syncwarp();
            }
        });
    }
};

} // namespace blasplan
