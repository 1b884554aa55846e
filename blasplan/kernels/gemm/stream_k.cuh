// Stream-K. All but the last whole wave of tiles go to one block each. The k-tiles of the other
// tiles are shared out evenly, so a block may have only a part of a tile.
//
// No block ever waits for another, so they need not be resident together. A warp leaves its partial
// sums in scratch, and arrives at a counter. The last to arrive adds all parts in the order of K.

#pragma once

#include "common/warp.cuh"
#include "gemm/scheduler.cuh"

namespace blasplan {

// A counter that no launch has to clear. It counts in its lowest byte, and only while the other 56
// bits are its tag: whatever else the scratch holds stands for 0. The last to arrive takes the tag
// off again, so none outlasts its kernel. A whole warp calls each function.
struct Arrivals {
    uint64 word;

    uint64 tag() const { return (uint64(this) ^ 0x9e3779b97f4a7c) << 8; }
    bool is_counting(uint64 seen) const { return (seen ^ tag()) < 256; }

    // What lane 0 has acquired, all lanes have.
    static uint64 for_all(uint64 x) { return __syncwarp(), __shfl_sync(~0u, x, 0); }

    uint64 peek() const {
        uint64 seen = 0;
        if (lane() == 0)
            asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(this) : "memory");
        return for_all(seen);
    }

    // It publishes what the warp has written, and gives the word as it was. If the swap fails,
    // another warp has put the tag on since `peek`.
    uint64 arrive(uint64 seen) {
        __syncwarp();
        if (lane() == 0) {
            if (!is_counting(seen))
                asm volatile("atom.relaxed.gpu.global.cas.b64 _, [%0], %1, %2;" ::"l"(this),
                             "l"(seen), "l"(tag())
                             : "memory");
            asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;"
                         : "=l"(seen)
                         : "l"(this)
                         : "memory");
        }
        return for_all(seen);
    }

    void close() {
        if (lane() == 0)
            asm volatile("st.relaxed.gpu.global.u64 [%0], 0;" ::"l"(this) : "memory");
    }
};

// It takes no groups and no clusters. The launch has so few blocks that a counter cannot overflow.
template <class Base, class Partials> struct StreamKScheduler : Base {
    using Args = Base::Args;
    using Index = Base::Index;
    using Work = Base::Work;

    // The last tiles' k-tiles are counted from 0 to `total`, and block b has `each` from b * each.
    struct Shares {
        uint32 k_tiles, waves, total, each; // those waves are whole tiles

        Shares(const Args &args) : k_tiles((uint32(args.k) + Base::TILE.k - 1) / Base::TILE.k) {
            const Index tiles = args.count;
            waves = max(uint32(tiles / gridDim.x), 1) - 1;
            total = uint32(tiles - Index(waves) * gridDim.x) * k_tiles;
            each = (total + gridDim.x - 1) / gridDim.x;
        }
    };

    // Past the block's last, it has no k-tiles.
    static Work work_of_turn(const Args &args, uint32 turn) {
        const Shares shares(args);
        if (turn < shares.waves) return Base(args).work_at(Index(turn) * gridDim.x + blockIdx.x);
        const uint32 start = blockIdx.x * shares.each, end = min(start + shares.each, shares.total);
        const uint32 tile = start / shares.k_tiles + turn - shares.waves;
        Work work = Base(args).work_at(Index(shares.waves) * gridDim.x + tile);
        work.before = tile * shares.k_tiles;
        work.last = min(end - min(end, work.before), shares.k_tiles);
        work.first = min(start - min(start, work.before), work.last);
        return work;
    }

    static Work first_work(const Args &args) { return work_of_turn(args, 0); }

    static void each_tile(const Args &args, auto visit) {
        for (uint32 turn = 0;; ++turn) {
            const Work work = work_of_turn(args, turn);
            if (work.first == work.last) break;
            visit(args, work);
        }
    }

    // A block's share may end with the start of a tile, which has its counters there; and it may
    // begin with a later part of one.
    template <int WARPS, int COUNT> struct Scratch {
        Arrivals counters[32];
        float4 parts[2][WARPS][COUNT / 4][32];
    };

    // Gives whether this warp now has the total.
    template <int WARPS, int COUNT>
    static bool fix_up(float (&accumulator)[COUNT], const Args &args, const Work &work,
                       uint32 warp) {
        const Shares shares(args);
        if (work.last - work.first == shares.k_tiles) return true;
        const uint32 first = work.before / shares.each, own = blockIdx.x - first;
        const uint32 others = (work.before + shares.k_tiles - 1) / shares.each - first;
        auto *blocks = reinterpret_cast<Scratch<WARPS, COUNT> *>(Partials::data(args)) + first;
        const auto part = [&](uint32 i) { return &blocks[i].parts[i > 0][warp][0][lane()]; };
        Arrivals &counter = blocks->counters[warp];

        // The first two parts commute, so either may stay in registers.
        const bool stays = own < 2;
        const uint64 seen = counter.peek(), complete = counter.tag() + others;
        if (!stays || seen != complete) {
#pragma unroll
            for (int j = 0; j < COUNT / 4; ++j) store(part(own) + 32 * j, &accumulator[4 * j]);
            if (counter.arrive(seen) != complete) return false;
        }
        counter.close();
#pragma unroll
        for (float &x : accumulator) x = stays ? x : -0.0f;

        // So many parts are loaded at a time, each in runs of so many vectors.
        constexpr int PARTS = COUNT <= 8 ? 4 : COUNT <= 24 ? 2 : 1;
        constexpr int RUN = COUNT <= 48 ? COUNT / 4 : COUNT % 32 ? COUNT / 8 : 8;
        static_assert(COUNT % (4 * RUN) == 0);
#pragma unroll 1
        for (uint32 done = stays; done <= others; done += PARTS) {
#pragma unroll
            for (int j = 0; j < COUNT / 4; j += RUN) {
                float found[PARTS][4 * RUN];
#pragma unroll
                for (int i = 0; i < PARTS * RUN; ++i) {
                    const uint32 next = done + i / RUN;
                    load_if(PARTS == 1 || next <= others, &found[i / RUN][i % RUN * 4],
                            part(stays && next == own ? 0 : next) + 32 * (j + i % RUN));
                }
#pragma unroll
                for (int i = 0; i < PARTS * 4 * RUN; ++i)
                    accumulator[4 * j + i % (4 * RUN)] += found[i / (4 * RUN)][i % (4 * RUN)];
            }
        }
        return true;
    }

    static void store(float4 *target, const float *x) {
        asm volatile("st.global.cg.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(x[0]),
                     "f"(x[1]), "f"(x[2]), "f"(x[3]));
    }
    // Or else it gives -0, which changes no sum.
    static void load_if(bool exists, float *x, const float4 *source) {
        x[0] = x[1] = x[2] = x[3] = -0.0f;
        if (exists)
            asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
                         : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
                         : "l"(source));
    }
};

} // namespace blasplan
