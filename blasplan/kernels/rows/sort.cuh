// `Sort` in sort.py: a stable counting sort. A block has one stretch of the ids and one range of
// the keys, and reads its ids twice. Each warp takes a part of the stretch, so counts by warp keep
// the positions in order. Blocks with the same range exchange their counts through a table.

#pragma once

#include "common/access.cuh"

namespace blasplan {

constexpr uint32 BINS = 256, RANGE = BINS - 1; // bin 0 counts the keys below the block's range
constexpr int AHEAD = 4;                       // loads that a thread has in flight

// What a launch does. BOTH needs the stretches of a range to be one block, or one cluster.
enum Phase { COUNT, PLACE, BOTH };

// Give `visit` the positions from `first` to `end`, 32 at a time, with their tokens and keys. An id
// that is no key gets the key after the last, and a lane that has no position gets ~0.
template <class Ids, class Args>
void each_key(const Args &args, uint32 first, uint32 end, auto visit) {
    for (uint32 start = first; start < end; start += 32 * AHEAD) {
        const uint32 own = start + threadIdx.x % 32;
        uint64 ids[AHEAD];
        uint32 tokens[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            Place<Args, 0> at;
            at.unravel(args, min(own + 32 * i, end - 1));
            ids[i] = read<Ids, int64>(args, offset_of<Ids>(args, at));
            tokens[i] = at.index[Args::RANK - 1];
        }
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            const uint32 position = own + 32 * i, key = min(ids[i], uint64(args.columns));
            visit(position, tokens[i], position < end ? key : ~0u);
        }
    }
}

// Those of `lanes` that have this lane's bin. `__match_any_sync` takes a turn for each value.
inline uint32 lanes_with(uint32 bin, uint32 lanes) {
#pragma unroll
    for (uint32 bit = 1; bit < BINS; bit *= 2) {
        const uint32 votes = __ballot_sync(~0u, bin & bit);
        lanes &= bin & bit ? votes : ~votes;
    }
    return lanes;
}

// Of the block's first BINS threads. All of its threads must call this.
inline int running_sum(int x) {
    __shared__ int of_warp[BINS / 32];
    const uint32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
    for (uint32 step = 1; step < 32; step *= 2) {
        const int below = __shfl_up_sync(~0u, x, step);
        if (lane >= step) x += below;
    }
    if (lane == 31 && warp < BINS / 32) of_warp[warp] = x;
    __syncthreads();
#pragma unroll
    for (uint32 i = 0; i < BINS / 32; ++i) x += i < warp ? of_warp[i] : 0;
    return x;
}

// There are `columns` keys and `k` stretches.
template <int WARPS, Phase PHASE, bool HAS_ZERO, class Ids, class Counts, class Ends, class Order,
          class Tokens, class Places>
void sort(const auto &args) {
    // By bin: the ids of the block's earlier warps; of other stretches; and of earlier stretches,
    // to which those of all lower bins are then added.
    __shared__ int ranks[WARPS][BINS], elsewhere[BINS], starts[BINS];
    const uint32 own = threadIdx.x, warp = own / 32, lane = own % 32;
    const uint32 count = args.count, keys = args.columns, stretches = Counts::present ? args.k : 1;
    const uint32 stretch = blockIdx.x % stretches, low = blockIdx.x / stretches * RANGE;
    const uint32 share = ((count - 1) / (32 * WARPS * stretches) + 1) * 32;
    const uint32 first = (stretch * WARPS + warp) * share, end = min(first + share, count);
#pragma unroll
    for (uint32 i = 0; i < BINS; i += 32) ranks[warp][i + lane] = 0;
    if (own < BINS) elsewhere[own] = starts[own] = 0;
    __syncwarp();
    pdl_wait();

    int below = 0, total = 0;
    each_key<Ids>(args, first, end, [&](uint32, uint32, uint32 key) {
        below += key < low;
        if (key - low < RANGE) atomicAdd(&ranks[warp][key - low + 1], 1);
    });
    if (below) atomicAdd(&ranks[warp][0], below);
    __syncthreads();
    if (own < BINS) {
#pragma unroll
        for (int i = 0; i < WARPS; ++i) {
            const int counted = ranks[i][own];
            ranks[i][own] = total, total += counted;
        }
    }

    if constexpr (Counts::present) {
        int *const table = Counts::data(args) + (blockIdx.x - stretch) * BINS;
        if (PHASE != PLACE && own < BINS) table[stretch * BINS + own] = total;
        if constexpr (PHASE == COUNT) return;
        if constexpr (PHASE == BOTH)
            asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
        int others = 0, earlier = 0;
        constexpr uint32 STEP = 32 * WARPS / BINS; // so many threads share a bin
        for (uint32 row = own / BINS; row < stretches; row += AHEAD * STEP) {
            int counted[AHEAD];
#pragma unroll
            for (int i = 0; i < AHEAD; ++i)
                counted[i] = table[min(row + i * STEP, stretches - 1) * BINS + own % BINS];
#pragma unroll
            for (int i = 0; i < AHEAD; ++i) {
                const uint32 other = row + i * STEP;
                others += counted[i] * (other != stretch && other < stretches);
                earlier += counted[i] * (other < stretch);
            }
        }
        atomicAdd(&elsewhere[own % BINS], others), atomicAdd(&starts[own % BINS], earlier);
        __syncthreads();
        if (own < BINS) total += elsewhere[own];
    }
    const int bound = running_sum(total);
    if (own < BINS) {
        starts[own] += bound - total;
        const bool is_wanted = own ? low + own <= keys : HAS_ZERO && low == 0;
        if (is_wanted && stretch == 0) Ends::data(args)[low + own - !HAS_ZERO] = bound;
    }
    __syncthreads();

    each_key<Ids>(args, first, end, [&](uint32 position, uint32 token, uint32 key) {
        const uint32 bin = key - low + 1, owners = __ballot_sync(~0u, key - low < RANGE);
        if (!owners) return;
        const uint32 alike = lanes_with(bin, owners);
        const bool is_own = owners >> lane & 1;
        const int rank = is_own ? ranks[warp][bin] + __popc(alike & ((1u << lane) - 1)) : 0;
        __syncwarp();
        if (is_own) {
            if (alike >> lane == 1) ranks[warp][bin] = rank + 1;
            const int place = starts[bin] + rank;
            Order::data(args)[place] = key < keys ? int(position) : -1;
            if constexpr (Tokens::present) Tokens::data(args)[place] = token;
            if constexpr (Places::present) Places::data(args)[position] = key < keys ? place : -1;
        }
        __syncwarp();
    });
}

// The same for at most 32 ids, which every warp reads. A thread counts those that come before its
// own id, and those before its own end. There is no barrier, and little code to fetch.
template <bool HAS_ZERO, class Ids, class Ends, class Order, class Tokens, class Places, class Args>
void sort_few(const Args &args) {
    const uint32 own = global_thread<Args>(), count = args.count, keys = args.columns;
    Place<Args, 0> at;
    at.unravel(args, min(own % 32, count - 1));
    const int64 offset = offset_of<Ids>(args, at);
    // Without this, the assembler would put the wait before the first fetch of the arguments.
    asm volatile("prefetch.global.L2 [%0];" ::"l"(Ids::data(args) + offset) : "memory");
    pdl_wait();
    const uint32 key = min(uint64(read<Ids, int64>(args, offset)), uint64(keys));
    int place = 0, end = 0;
#pragma unroll 1
    for (uint32 first = 0; first < count; first += 8) {
#pragma unroll
        for (uint32 i = 0; i < 8; ++i) {
            const uint32 other = __shfl_sync(~0u, own % 32 < count ? key : ~0u, first + i);
            place += other < key + (first + i < own), end += other < own + !HAS_ZERO;
        }
    }
    if (own < keys + HAS_ZERO) Ends::data(args)[own] = end;
    if (own >= count) return;
    Order::data(args)[place] = key < keys ? int(own) : -1;
    if constexpr (Tokens::present) Tokens::data(args)[place] = at.index[Args::RANK - 1];
    if constexpr (Places::present) Places::data(args)[own] = key < keys ? place : -1;
}

} // namespace blasplan
