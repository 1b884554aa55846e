// Where the panels of a tile lie in an operand, and realigning those whose rows are not aligned.
// A panel has 64 of M or N by 128 bytes of K. Like its array, it is K-major or MN-major.

#pragma once

#include "common/access.cuh"
#include "gemm/pipeline.cuh"

namespace blasplan {

using Panel = Swizzled<64>;

// REALIGNED is cp.async from the boundary before each row, which the consumers then shift into
// place. SCALAR loads go through registers, and serve any strides.
enum Method { TMA, CP_ASYNC, REALIGNED, SCALAR };

struct Loading {
    Method method;
    bool is_mn_major;
};

// A row that starts past a boundary reaches into a ninth piece of 16 bytes.
using Overhang = uint4[64];

// Four warps share a panel. Each thread has the same piece of every sixteenth row.
inline uint32 top_row() { return threadIdx.x % 128 / 8; }
inline uint32 own_piece() { return threadIdx.x % 8; }

// What a panel holds of the array: from where, and how many rows of how many elements.
struct Source {
    const uint16 *first;
    int64 pitch, step;
    int rows, length;

    // The elements by which each of this thread's rows starts past a boundary, in every k-tile.
    uint32 skew() const { return uint64(first + top_row() * pitch) / 2 % 8; }
};

// AXIS is 0 for `a`, whose panels follow each other along M, and 1 for `b` and N. Indices, if
// present, gather along that axis.
template <class Scheduler, int AXIS_, class A_, class Indices_, Loading L> struct Panels {
    using Args = Scheduler::Args;
    using Work = Scheduler::Work;
    using A = A_;
    using Indices = Indices_;
    static_assert(A::bits == 16);
    static constexpr int AXIS = AXIS_, TILE_K = Scheduler::TILE.k;
    static constexpr Method METHOD = L.method;
    static constexpr bool IS_MN_MAJOR = L.is_mn_major;
    static constexpr int COUNT = (AXIS ? Scheduler::TILE.n : Scheduler::TILE.m) / 64;
    static constexpr int OVERHANGS = METHOD == REALIGNED ? COUNT : 0;
    static constexpr bool IS_STACKED = Scheduler::CONFIG.is_stacked && AXIS == 0;
    // The panels of each half of a gate, or of each matrix of a stack.
    static constexpr int EACH = (AXIS ? Scheduler::COLUMNS : Scheduler::ROWS) / 64;

    const Args &args;
    const Work &work;
    const int64 matrix;

    Panels(const Args &args, const Work &work)
        : args(args), work(work), matrix(offset_of<A, 2>(args, work.corner)) {}

    int64 stride(int axis) const { return A::stride(args, axis); }
    static bool is_up(int panel) { return AXIS && panel >= EACH; } // a gate's second half

    // Along M or N: where a panel starts, and how much of the tile is left from there.
    int64 origin(int panel) const { return work.corner.index[AXIS] + panel % EACH * 64; }
    int extent(int panel) const {
        if constexpr (IS_STACKED) return work.of_matrix(panel, args).rows;
        else return (AXIS ? work.columns : work.rows) - panel % EACH * 64;
    }

    Source source(int panel, uint32 k) const {
        const int rest = min(work.end - k, TILE_K);
        const uint16 *first = reinterpret_cast<const uint16 *>(args.data[A::slot + is_up(panel)]) +
                              matrix + (Indices::present ? 0 : origin(panel)) * stride(AXIS) +
                              k * stride(Args::K);
        if constexpr (IS_STACKED) first += panel * stride(2);
        if constexpr (IS_MN_MAJOR)
            return {first, stride(Args::K), stride(AXIS), rest, extent(panel)};
        else return {first, stride(AXIS), stride(Args::K), extent(panel), rest};
    }
};

// The consumers do this, in place, so that the producers never wait for memory.
template <class Operand, int WARPGROUPS> struct Realigner {
    static constexpr int ROUNDS = Operand::OVERHANGS / WARPGROUPS;
    static_assert(Operand::OVERHANGS % WARPGROUPS == 0);
    uint32 skews = 0; // four bits for each round, of which the highest says that there is a panel

    Realigner(const Operand &operand, uint32 warp) {
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round)
            if (const int panel = round * WARPGROUPS + warp / 4; operand.extent(panel) > 0)
                skews |= (8 + operand.source(panel, operand.work.start).skew()) << 4 * round;
    }

    void realign(Panel *panels, Overhang *overhangs, uint32 warp) const {
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round) {
            const uint32 panel = round * WARPGROUPS + warp / 4, skew = skews >> 4 * round;
            if (!(skew & 8)) continue;
            const auto at = [&](int piece) {
                return reinterpret_cast<uint4 *>(panels[panel].piece(top_row(), piece));
            };
            const bool is_last = own_piece() == 7;
            uint4 *low = at(own_piece()), found[4];
            const uint4 *high = is_last ? &overhangs[panel][top_row()] : at(own_piece() + 1);
#pragma unroll
            for (int i = 0; i < 4; ++i)
                found[i] = realigned(low[128 * i], high[(is_last ? 16 : 128) * i], skew);
            __syncwarp();
#pragma unroll
            for (int i = 0; i < 4; ++i) low[128 * i] = found[i];
        }
    }
};

} // namespace blasplan
