// A GEMM without tensor cores, for any types and strides. Each sum takes K in order. A block takes
// one tile at a time, and each thread 4 by 4 of its elements.
//
// The axes are N, M, the batch, and a last one whose valid part is the rows of a gathered operand.

#pragma once

#include "common/epilogue.cuh"
#include "common/groups.cuh"

namespace blasplan {

constexpr int SIDE = 16, EACH = 4, TILE = SIDE * EACH, TILE_K = 16;
static_assert(SIDE * SIDE == THREADS);

// RAGGED is 0, 1 or 2 for groups along N, M or K, which are then the batch; or else -1.
template <int RAGGED, class Offsets, class Args> struct SimtTile {
    Place<Args, 0> at;       // its batch
    int64 first[3], end[3];  // along N, M and K
    bool is_unowned = false; // by any group

    SimtTile(const Args &args, Args::Index number) {
        at.unravel(args, number);
#pragma unroll
        for (int d = 0; d < 2; ++d)
            first[d] = int64(at.index[d]) * TILE, end[d] = args.axes[d].valid;
        first[2] = 0, end[2] = args.k;
        if constexpr (RAGGED >= 0) {
            Groups<Offsets, Args> groups(args, end[RAGGED], TILE);
            const Span span =
                RAGGED == 2 ? groups.group(at.index[2]) : groups.tile(at.index[RAGGED]);
            first[RAGGED] = span.start, end[RAGGED] = span.end;
            is_unowned = span.group == groups.count;
            at.index[2] = is_unowned ? 0 : span.group;
        }
    }
};

// Brings a k-tile of the operand whose other axis is AXIS to shared memory.
template <class A, class Indices, int AXIS, class Args> struct SimtLoader {
    static constexpr int COUNT = TILE * TILE_K / THREADS;
    const Args &args;
    const bool is_k_major = A::stride(args, AXIS) != 1;
    int64 starts[COUNT];
    bool exists[COUNT];

    // Neighbouring threads follow the operand's memory.
    int mn_of(int i) const { return is_k_major ? number(i) / TILE_K : number(i) % TILE; }
    int k_of(int i) const { return is_k_major ? number(i) % TILE_K : number(i) / TILE; }
    static int number(int i) { return i * THREADS + threadIdx.x; }

    SimtLoader(const Args &args, const auto &tile) : args(args) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            int64 index = tile.first[AXIS] + mn_of(i);
            exists[i] = index < tile.end[AXIS];
            if (Indices::present && exists[i]) {
                index = read<Indices, int64>(args, index * Indices::stride(args, AXIS));
                exists[i] = index >= 0 && index < args.axes[Args::RANK - 1].valid;
            }
            starts[i] =
                offset_of<A, 2>(args, tile.at) + (exists[i] ? index : 0) * A::stride(args, AXIS);
        }
    }

    template <class Sum> void load(Sum (&panel)[TILE_K][TILE + 1], int64 first, int64 end) const {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            const int64 k = first + k_of(i);
            Sum value = Sum(0);
            if (exists[i] && k < end)
                value = read<A, Sum>(args, starts[i] + k * A::stride(args, Args::K));
            panel[k_of(i)][mn_of(i)] = value;
        }
    }
};

// Adds that part of K. Every thread of the block must call this.
template <class Sum>
void multiply(Sum (&sums)[EACH][EACH], const auto &rows, const auto &columns, int64 first,
              int64 end) {
    __shared__ Sum a[TILE_K][TILE + 1], b[TILE_K][TILE + 1];
    for (int64 k = first; k < end; k += TILE_K) {
        rows.load(a, k, end), columns.load(b, k, end);
        __syncthreads();
#pragma unroll 4
        for (int d = 0; d < TILE_K; ++d)
#pragma unroll
            for (int i = 0; i < EACH; ++i)
#pragma unroll
                for (int j = 0; j < EACH; ++j)
                    multiply_add(sums[i][j], a[d][threadIdx.x / SIDE + i * SIDE],
                                 b[d][threadIdx.x % SIDE + j * SIDE]);
        __syncthreads();
    }
}

// A sum over more than LONG_K is promoted. That is 0 if none can be so long.
template <int LONG_K, class Sum>
void accumulate(Sum (&sums)[EACH][EACH], const auto &rows, const auto &columns, int64 first,
                int64 end) {
    if constexpr (LONG_K == 0) return multiply(sums, rows, columns, first, end);
    Sum partials[EACH][EACH] = {};
    for (const int span = end - first > LONG_K ? KAHAN_K : LONG_K; LONG_K && first < end;
         first += span) {
        multiply(partials, rows, columns, first, min(first + span, end));
#pragma unroll
        for (int i = 0; i < EACH * EACH; ++i)
            promote(sums[i / EACH][i % EACH], partials[i / EACH][i % EACH]);
    }
}

// Unless its epilogue IS_GROUPED, what is in no group is cleared.
template <int RAGGED, bool IS_GROUPED, int LONG_K, class Sum, class A, class B, class Offsets,
          class AIndex, class BIndex, class Epilogue, class Args>
void simt(const Args &args) {
    using Math = Epilogue::Math;
    using Index = Args::Index;
    pdl_wait();
    typename Epilogue::Amax amax;
    for (Index number = blockIdx.x; number < Index(args.count); number += gridDim.x) {
        const SimtTile<RAGGED, Offsets, Args> tile(args, number); // the same in every thread
        Sum sums[EACH][EACH] = {};
        if (A::present && !tile.is_unowned)
            accumulate<LONG_K>(sums, SimtLoader<A, AIndex, 1, Args>(args, tile),
                               SimtLoader<B, BIndex, 0, Args>(args, tile), tile.first[2],
                               tile.end[2]);

        auto at = tile.at;
        at.index[0] = tile.first[0] + threadIdx.x % SIDE, at.gap = SIDE, at.end = tile.end[0];
        // Each row takes the first place in turn, so the same instructions finish them all.
#pragma unroll 1
        for (int i = 0; i < EACH; ++i) {
            const int64 row = tile.first[1] + threadIdx.x / SIDE + i * SIDE;
            if (row >= tile.end[1] || !at.has(0)) break;
            at.index[1] = row;
            Math y[EACH];
#pragma unroll
            for (int j = 0; j < EACH; ++j) {
                y[j] = convert<Math>(sums[0][j]);
#pragma unroll
                for (int next = 1; next < EACH; ++next) sums[next - 1][j] = sums[next][j];
            }
            if constexpr (IS_GROUPED)
                finish<Epilogue>(y, args, InGroups<decltype(at)>{at, tile.is_unowned}, amax);
            else if (!tile.is_unowned) finish<Epilogue>(y, args, at, amax);
            else Epilogue::Outputs::each([&]<class Output>(Output) { store<Output>(y, args, at); });
        }
    }
    amax.close();
}

} // namespace blasplan
