// Loading an operand's panels. Past the end of K they hold zeros. Past the end of M or N they may
// hold anything, which meets only accumulators that are never stored.

#pragma once

#include "gemm/dense/panels.cuh"
#include "gemm/tma.cuh"

namespace blasplan {

inline uint16 load_if(bool exists, const uint16 *source) {
    uint16 x = 0;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.L2::256B.u16 %0, [%1]; }"
                 : "+h"(x)
                 : "l"(source), "r"(uint32(exists)));
    return x;
}

// With TMA alone there is one producer warp, and else a warpgroup.
template <class Operand, int PRODUCER_WARPS, bool HAS_GROUPS_ALONG_K> struct Loader {
    using A = Operand::A;
    using Indices = Operand::Indices;
    static constexpr int PANELS = Operand::COUNT, AXIS = Operand::AXIS;
    static constexpr Method METHOD = Operand::METHOD;
    static constexpr bool KEEPS_ROWS = Indices::present && METHOD == CP_ASYNC;

    const Operand operand;
    int64 kept[KEEPS_ROWS ? 4 * PANELS : 1]; // the offsets of the gathered rows that it copies
    static constexpr int64 NOWHERE = 1;      // as those are aligned

    static uint32 thread() { return threadIdx.x % (32 * PRODUCER_WARPS); }

    // The operand's row that stands at this place, or -1. The last axis has their number. Without
    // a branch, a thread has all its indices in flight at once.
    int gathered(int panel, int row) const {
        const auto &args = operand.args;
        const int64 at = operand.origin(0) + min(64 * panel + row, operand.extent(0) - 1);
        const uint64 found = read<Indices, int64>(args, at * Indices::stride(args, AXIS));
        return found < args.axes[Operand::Args::RANK - 1].valid ? int(found) : -1;
    }

    Loader(const Operand &operand) : operand(operand) {
        if constexpr (KEEPS_ROWS) {
#pragma unroll
            for (int i = 0; i < 4 * PANELS; ++i) {
                const int row = i % 4 * 16 + top_row(), found = gathered(i / 4, row);
                const bool exists = found >= 0 && row < operand.extent(i / 4);
                kept[i] = exists ? found * operand.stride(AXIS) : NOWHERE;
            }
        }
    }

    void by_tma(Panel *panels, const TensorMaps &maps, uint32 k, Barrier &full) const {
        if (thread() >= 32 || !is_elected()) return;
        TmaMatrix<A> matrix(operand.args, operand.work.corner);
        int count = 0;
#pragma unroll
        for (int i = 0; i < PANELS; ++i) count += operand.extent(i) > 0;
        full.expect(count * sizeof(Panel));
#pragma unroll
        for (int i = 0; i < PANELS; ++i, matrix.batch[0] += Operand::IS_STACKED) {
            const TensorMap &map = !AXIS ? maps.a : Operand::is_up(i) ? maps.b_up : maps.b;
            const uint32 mn = operand.origin(i);
            constexpr bool is_mn_major = Operand::IS_MN_MAJOR;
            if (operand.extent(i) > 0)
                matrix.load(map, &panels[i], is_mn_major ? mn : k, is_mn_major ? k : mn, full);
        }
    }

    // What lies before a row in its first piece is never used, and never in another allocation.
    void by_cp_async(Panel *panels, Overhang *overhangs, uint32 k) const {
        const int top = top_row(), piece = own_piece();
        char *target = panels->piece(top, piece);
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
            if (operand.extent(panel) <= 0) continue;
            const Source from = operand.source(panel, k);
            const int skew = METHOD == REALIGNED ? from.skew() : 0;
            const int size = 2 * min(max(from.length + skew - 8 * piece, 0), 8);
            const uint16 *row = from.first - skew + (KEEPS_ROWS ? 0 : top * from.pitch),
                         *first = row + 8 * piece;
            if (METHOD == REALIGNED && piece < 4) {
                const int rest = 2 * max(min(from.length, 64) + skew - 64, 0);
                cp_async<16>(reinterpret_cast<char *>(&overhangs[panel][top + 16 * piece]),
                             reinterpret_cast<const char *>(row + 16 * piece * from.pitch + 64),
                             top + 16 * piece < from.rows ? rest : 0);
            }
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int64 offset =
                    KEEPS_ROWS ? kept[KEEPS_ROWS * (4 * panel + i)] : 16 * i * from.pitch;
                const bool exists = KEEPS_ROWS ? !(offset & NOWHERE) : top + 16 * i < from.rows;
                cp_async<16>(target + (4 * panel + i) * sizeof(Panel) / 4,
                             reinterpret_cast<const char *>(first + (offset & ~NOWHERE)),
                             exists ? size : 0);
            }
        }
    }

    // A warp takes a row at a time, so its loads coalesce whatever their alignment.
    void by_scalars(Panel *panels, uint32 k) const {
#pragma unroll 1
        for (int panel = 0; panel < PANELS; ++panel) {
            if (operand.extent(panel) <= 0) continue;
            const Source from = operand.source(panel, k);
            const int top = thread() / 32, column = 2 * lane();
            uint16 found[16][2];
#pragma unroll
            for (int i = 0; i < 16; ++i) {
                const int place = 4 * i + top;
                const int row = Indices::present ? gathered(panel, place) : place;
                const bool exists = row >= 0 && place < from.rows;
                const uint16 *first = from.first + row * from.pitch + column * from.step;
                found[i][0] = load_if(exists && column < from.length, first);
                found[i][1] = load_if(exists && column + 1 < from.length, first + from.step);
            }
#pragma unroll
            for (int i = 0; i < 16; ++i) {
                auto piece =
                    reinterpret_cast<uint32 *>(panels[panel].piece(4 * i + top, lane() / 4));
                piece[lane() % 4] =
                    (found[i][0] | uint32(found[i][1]) << 16) ^ A::neg * 0x80008000u;
            }
        }
    }

    // Whatever needs no registers is started first. TMA stops only at the end of an array, so the
    // end of a group is left to cp.async.
    void start(Panel *panels, Overhang *overhangs, const TensorMaps &maps, uint32 k,
               Barrier &full) const {
        if constexpr (METHOD == TMA)
            if (!HAS_GROUPS_ALONG_K || operand.work.end - k >= Operand::TILE_K)
                return by_tma(panels, maps, k, full);
        if constexpr (METHOD != SCALAR && (METHOD != TMA || HAS_GROUPS_ALONG_K))
            by_cp_async(panels, overhangs, k);
    }
    void complete(Panel *panels, uint32 k) const {
        if constexpr (METHOD == SCALAR) by_scalars(panels, k);
    }
};

} // namespace blasplan
