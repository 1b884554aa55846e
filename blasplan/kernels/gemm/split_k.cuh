// Adding up the accumulators of all the warps that share a part of a tile: those of each K group in
// a block, and of each block in a cluster. They meet in shared memory, and add in a fixed order.

#pragma once

#include "common/pairs.cuh"
#include "gemm/pipeline.cuh"

namespace blasplan {

// The producers of a cluster have one tile, and count as arrived once they have exited.
template <bool PUBLISHES> void sync_cluster() {
    if constexpr (PUBLISHES)
        asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    else asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

template <class Mainloop> struct SplitK {
    using Scheduler = Mainloop::Scheduler;
    static constexpr int BLOCKS = Scheduler::CONFIG.split_k, GROUPS = Mainloop::K_GROUPS;
    static constexpr int WARPS = Mainloop::WARPS, COUNT = Mainloop::ACCUMULATORS;
    static constexpr bool IS_CLUSTER = BLOCKS > 1;

    // The blocks of a cluster share out a tile's warps. Or, if each warp has all the rows, they
    // share those: then all warps add and store, and each has a SHARE of its accumulators.
    static constexpr bool SHARES_ROWS =
        IS_CLUSTER && Mainloop::IS_TRANSPOSED && Scheduler::ROWS % (8 * BLOCKS) == 0;
    static constexpr int SHARE = SHARES_ROWS ? COUNT / BLOCKS : COUNT;

    // A cluster has no further tile, so its partial sums take the place of the pipeline's stages.
    // Otherwise each warp of the first K group has room for those of the others.
    using Partial = float4[COUNT / 4][32];
    static constexpr int WARP_BYTES = IS_CLUSTER ? 0 : (GROUPS - 1) * sizeof(Partial);
    static_assert(!IS_CLUSTER ||
                  sizeof(Partial[GROUPS][WARPS]) <= sizeof(typename Mainloop::Storage));

    static float4 read(const float4 &own, uint32 block) {
        if constexpr (!IS_CLUSTER) return own;
        float4 x;
        if constexpr (IS_CLUSTER)
            asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %4, %5;"
                         "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [at]; }"
                         : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
                         : "r"(in_shared(&own)), "r"(block));
        return x;
    }

    template <class Work> static Work share_of(Work work) {
        if constexpr (SHARES_ROWS) {
            constexpr int ROWS = Scheduler::ROWS / BLOCKS;
            const int top = ROWS * Scheduler::split();
            work.corner.index[0] += top, work.rows = min(max(int(work.rows) - top, 0), ROWS);
        }
        return work;
    }

    // Gives whether this warp now has a total.
    static bool reduce(auto (&accumulator)[COUNT], uint32 group, uint32 warp, char *buffer) {
        if constexpr (BLOCKS * GROUPS > 1) {
            static_assert(sizeof(accumulator) == sizeof(float[COUNT]));
            const auto partial = [&](uint32 group) -> Partial & {
                if constexpr (IS_CLUSTER) return shared<Partial[GROUPS][WARPS]>()[group][warp];
                else return reinterpret_cast<Partial *>(buffer)[group - 1];
            };
            sync_consumers<GROUPS * WARPS>();
            if (IS_CLUSTER || group) {
#pragma unroll
                for (int j = 0; j < COUNT / 4; ++j)
                    memcpy(&partial(group)[j][lane()], &accumulator[4 * j], sizeof(float4));
            }
            if constexpr (IS_CLUSTER) sync_cluster<true>();
            else sync_consumers<GROUPS * WARPS>();
            if (group || (!SHARES_ROWS && warp % BLOCKS != Scheduler::split())) return false;
            const uint32 first = SHARES_ROWS * Scheduler::split() * SHARE / 4;
#pragma unroll
            for (int j = SHARE; j < COUNT; ++j) accumulator[j] = 0;
            const auto add = [&](uint32 i, bool is_first) {
#pragma unroll
                for (int j = 0; j < SHARE; j += 4) {
                    const float4 x = read(partial(i % GROUPS)[first + j / 4][lane()], i / GROUPS);
                    const float four[] = {x.x, x.y, x.z, x.w};
#pragma unroll
                    for (int e = 0; e < 4; ++e)
                        accumulator[j + e] = is_first ? four[e] : accumulator[j + e] + four[e];
                }
            };
            if constexpr (IS_CLUSTER) add(0, true);
            // The largest accumulator would spill if a loop of one turn were flattened.
            constexpr int PARTIALS = BLOCKS * GROUPS, IN_FLIGHT = (COUNT < 32 ? 32 : COUNT) / SHARE;
#pragma unroll IN_FLIGHT
            for (uint32 i = 1; i < (SHARE > 64 ? in_register(PARTIALS) : PARTIALS); ++i)
                add(i, false);
            if constexpr (!IS_CLUSTER) __syncwarp(); // the store reuses the buffer
        }
        return true;
    }

    // A block's shared memory must outlast the others' reading.
    static void close() {
        if constexpr (IS_CLUSTER) sync_cluster<false>();
    }
};

} // namespace blasplan
