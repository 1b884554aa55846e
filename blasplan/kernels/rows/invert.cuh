// `Invert` in indexed.py: a stable counting sort. A block has THREADS rows, and reads the indices
// twice. Each warp takes one stretch of them, so counts by warp keep the positions in order.

#pragma once

#include "common/access.cuh"

namespace blasplan {

// Give `visit` each position of this warp's stretch, 32 at a time, and the row that it names.
template <int WARPS, class Indices, class Args> void each_index(const Args &args, auto visit) {
    constexpr int AHEAD = 8; // indices that a thread asks for at once
    const int share = (args.k + WARPS - 1) / WARPS, first = threadIdx.x / 32 * share;
    const int end = min(first + share, int(args.k));
    for (int start = first; start < end; start += 32 * AHEAD) {
        const int own = start + threadIdx.x % 32;
        int64 rows[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            const int64 offset = (own + 32 * i) * Indices::stride(args, Args::K);
            rows[i] = own + 32 * i < end ? read<Indices, int64>(args, offset) : -1;
        }
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) visit(own + 32 * i, rows[i]);
    }
}

template <int WARPS, class Indices, class Offsets, class Out> void invert(const auto &args) {
    __shared__ int places[WARPS][THREADS], totals[THREADS], earlier;
    const int own = threadIdx.x, warp = own / 32, lane = own % 32;
    const int low = blockIdx.x * THREADS, high = min(low + THREADS, int(args.count) - 1);
    for (int row = lane; row < THREADS; row += 32) places[warp][row] = 0;
    if (own == 0) earlier = 0;
    __syncthreads();
    pdl_wait();

    int below = 0;
    each_index<WARPS, Indices>(args, [&](int, int64 row) {
        below += row >= 0 && row < low;
        if (row >= low && row < high) atomicAdd(&places[warp][row - low], 1);
    });
    if (below) atomicAdd(&earlier, below);
    __syncthreads();
    if (own < THREADS) {
        int total = 0;
        for (int i = 0; i < WARPS; ++i) total += places[i][own];
        totals[own] = total;
    }
    __syncthreads();
    if (own < THREADS) {
        int place = earlier;
#pragma unroll 8
        for (int row = 0; row < own; ++row) place += totals[row];
        if (low + own <= high) Offsets::data(args)[low + own] = place;
        for (int i = 0; i < WARPS; ++i) {
            const int count = places[i][own];
            places[i][own] = place, place += count;
        }
    }
    __syncthreads();

    each_index<WARPS, Indices>(args, [&](int position, int64 row) {
        const bool is_own = row >= low && row < high;
        const uint32 owners = __ballot_sync(~0u, is_own);
        if (is_own) {
            const uint32 alike = __match_any_sync(owners, int(row));
            const int place = places[warp][row - low] + __popc(alike & ((1u << lane) - 1));
            Out::data(args)[place] = position;
            __syncwarp(owners);
            if (alike >> lane == 1) places[warp][row - low] = place + 1;
        }
        __syncwarp();
    });
}

} // namespace blasplan
