// Finding the groups of a ragged product, which are axis 2, whatever their offsets hold.

#pragma once

#include "common/access.cuh"

namespace blasplan {

// A group's part of the ragged axis, or one tile's. What lies past the last end counts as one more
// group, whose index is the number of groups.
struct Span {
    int group, start, end;
};

// A warp reads 32 ends at a time, and each lane keeps one. An end is the running maximum of those
// given, kept within 0 to `total`. All of a warp's lanes must ask the same questions, and the
// numbers that they ask for may never fall.
template <class Offsets, class Args> struct Groups {
    const Args &args;
    const int count, total;
    const uint32 tile_size;
    int first = -32, start = 0, end = 0;  // the group of lane 0, and this lane's bounds
    uint32 tiles = 0;  // of the groups up to and including this lane's

    Groups(const Args &args, int total, uint32 tile_size)
        : args(args), count(args.axes[2].valid), total(total), tile_size(tile_size) {}

    uint32 own_tiles() const { return (uint32(end - start) + tile_size - 1) / tile_size; }

    void advance() {
        const int lane = threadIdx.x % 32, end_before = __shfl_sync(~0u, end, 31);
        const uint32 tiles_before = __shfl_sync(~0u, tiles, 31);
        first += 32;
        const int group = first + lane;
        const int64 given =
            group < count ? read<Offsets, int64>(args, group * Offsets::stride(args, 2)) : total;
        end = given < end_before ? end_before : given > total ? total : int(given);
#pragma unroll
        for (int step = 1; step < 32; step *= 2) end = max(end, __shfl_up_sync(~0u, end, step));
        start = __shfl_up_sync(~0u, end, 1);
        if (lane == 0) start = end_before;
        tiles = own_tiles();
#pragma unroll
        for (int step = 1; step < 32; step *= 2) {
            const uint32 below = __shfl_up_sync(~0u, tiles, step);
            if (lane >= step) tiles += below;
        }
        tiles += tiles_before;
    }

    Span of_lane(int lane) const {
        return {first + lane, __shfl_sync(~0u, start, lane), __shfl_sync(~0u, end, lane)};
    }

    Span group(int index) {
        while (first + 32 <= index) advance();
        return of_lane(index - first);
    }

    // Each group is cut into tiles from its start. There are at most `count` more than `total`
    // alone would make. This finds a tile's group, and the tiles before that group's. Past the last
    // the span is empty.
    Span owner(uint32 index, uint32 &before) {
        while (__shfl_sync(~0u, tiles, 31) <= index) {
            if (first + 32 > count) return before = index, Span{count, total, total};
            advance();
        }
        const int lane = __ffs(__ballot_sync(~0u, tiles > index)) - 1;
        before = __shfl_sync(~0u, tiles - own_tiles(), lane);
        return of_lane(lane);
    }

    Span tile(uint32 index) {
        uint32 before;
        Span span = owner(index, before);
        span.start += (index - before) * tile_size;
        span.end = span.start + min(uint32(span.end - span.start), tile_size);
        return span;
    }
};

} // namespace blasplan
