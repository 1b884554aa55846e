// `CutGroups` and `AddSpans` in steps.py. The groups are axis 2.

#pragma once

#include "common/groups.cuh"
#include "passes/pass.cuh"

namespace blasplan {

// A warp takes one group, and one more takes the spans that are left over. There are `columns`
// spans, and the valid part of axis 1 is their length.
template <class Offsets, class Ends, class Firsts, class Args> void cut_groups(const Args &args) {
    pdl_wait();
    const int group = global_thread<Args>() / 32, lane = threadIdx.x % 32;
    const int64 length = args.axes[1].valid;
    Groups<Offsets, Args> groups(args, args.k, length);
    if (group > groups.count) return;
    const Span own = groups.group(group);
    const int64 first = __shfl_sync(~0u, groups.tiles - groups.own_tiles(), group % 32);
    if (lane == 0) Firsts::data(args)[group] = first;

    const bool is_rest = group == groups.count;
    const int64 end = is_rest ? own.start : own.end;
    const int64 count = is_rest ? args.columns - first : (end - own.start + length - 1) / length;
    for (int64 i = lane; i < count; i += 32)
        Ends::data(args)[first + i] = min(own.start + (i + 1) * length, end);
}

// V elements of a row have PARTS threads, in different warps. Each adds one run of the group's
// spans, and the first then adds the others' sums in order.
template <int V, bool IS_STRIPED, int PARTS, class X, class Firsts, class Epilogue, class Args>
void add_spans(const Args &args) {
    using Sum = X::Type;
    using Math = Epilogue::Math;
    constexpr int PLACES = THREADS / PARTS;
    static_assert(PLACES % 32 == 0);
    pdl_wait<false>();
    const int part = threadIdx.x / PLACES, place = threadIdx.x % PLACES;
    const auto number = typename Args::Index(blockIdx.x) * PLACES + place;
    const bool exists = number < args.threads();
    const auto at = Place<Args, 0>::template of_thread<V, IS_STRIPED>(args, exists ? number : 0);

    Sum sums[V] = {};
    if (exists) {
        const int64 first = Firsts::data(args)[at.index[2]];
        const int64 count = Firsts::data(args)[at.index[2] + 1] - first;
        add_up<X>(sums, args, at, first + count * part / PARTS, first + count * (part + 1) / PARTS);
    }
    if constexpr (PARTS > 1) {
        __shared__ Sum parts[PARTS][V][PLACES];
#pragma unroll
        for (int j = 0; j < V; ++j) parts[part][j][place] = sums[j];
        __syncthreads();
        if (part) return;
#pragma unroll
        for (int other = 1; other < PARTS; ++other)
#pragma unroll
            for (int j = 0; j < V; ++j) sums[j] = sums[j] + parts[other][j][place];
    }

    typename Epilogue::Amax amax;
    Math y[V];
#pragma unroll
    for (int j = 0; j < V; ++j) y[j] = convert<Math>(sums[j]);
    if (exists) finish<Epilogue>(y, args, at, amax);
    amax.close();
}

} // namespace blasplan
