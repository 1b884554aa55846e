// Loading an operand's panels. Past the end of K they hold zeros. Past the end of M or N they may
// hold anything, which meets only accumulators that are never stored.

#pragma once

#include "gemm/panels.cuh"
#include "gemm/tma.cuh"

namespace blasplan {

inline uint16 load_if(bool exists, const uint16 *source) {
    uint16 x = 0;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.L2::256B.u16 %0, [%1]; }"
                 : "+h"(x)
                 : "l"(source), "r"(uint32(exists)));
    return x;
}

// One element, or zero.
template <class T> void cp_async_if(bool exists, char *target, const T *source) {
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0;"
                 "cp.async.ca.shared.global.L2::256B [%0], [%1], %3, p; }" ::"r"(in_shared(target)),
                 "l"(source), "r"(uint32(exists)), "n"(sizeof(T)));
}

// With TMA alone there is one producer warp, and else a warpgroup.
template <class Operand, int PRODUCER_WARPS> struct Loader {
    using A = Operand::A;
    using Element = Operand::Element;
    using Indices = Operand::Indices;
    static constexpr int PANELS = 64 * Operand::COUNT / Operand::HEIGHT, AXIS = Operand::AXIS;
    static constexpr int TILE_K = Operand::TILE_K, PIECE = Operand::PIECE;
    static constexpr Method METHOD = Operand::METHOD;
    static constexpr bool KEEPS_ROWS = Indices::present && METHOD == CP_ASYNC;
    static constexpr bool BY_REGISTERS = METHOD == SCALAR && A::bits < 32; // too small for cp.async
    static constexpr bool ALWAYS_COPIES = METHOD != TMA && !BY_REGISTERS;
    static constexpr bool COPIES = !Operand::BY_TMA_ALONE && !BY_REGISTERS;

    const Operand operand;
    int64 offsets[KEEPS_ROWS ? 4 * PANELS : 1]; // the offsets of the gathered rows that it copies
    static constexpr int64 NOWHERE = 1;      // in bytes, and those are aligned

    static uint32 thread() { return threadIdx.x % (32 * PRODUCER_WARPS); }

    Loader(const Operand &operand) : operand(operand) {
        if constexpr (KEEPS_ROWS) {
#pragma unroll
            for (int i = 0; i < 4 * PANELS; ++i) {
                const int row = i % 4 * 16 + top_row(), found = operand.gathered(i / 4, row);
                const bool exists = found >= 0 && row < operand.extent(i / 4);
                offsets[i] = exists ? found * operand.stride(AXIS) * sizeof(Element) : NOWHERE;
            }
        }
    }

    void by_tma(Panel *panels, const TensorMaps &maps, uint32 k, Barrier &full) const {
        if (thread() >= 32 || !is_elected()) return;
        TmaMatrix<A> matrix(operand.args, operand.work.corner);
        int count = 0;
#pragma unroll
        for (int i = 0; i < PANELS; ++i) count += operand.extent(i) > 0;
        full.expect(count * operand.tma_bytes());
#pragma unroll
        for (int i = 0; i < PANELS; ++i, matrix.batch[0] += Operand::IS_STACKED) {
            const TensorMap &map = !AXIS ? maps.a : Operand::is_up(i) ? maps.b_up : maps.b;
            constexpr int words = sizeof(Element) > 8 ? 2 : 1; // TMA has no wider elements
#pragma unroll
            for (int box = 0; box < Operand::BOXES; ++box) {
                const uint32 mn = operand.origin(i) + box * TILE_K;
                const uint32 inner = Operand::IS_MN_MAJOR ? mn : k;
                char *target = panels->rows[0] + 128 * (i * Operand::HEIGHT + box * TILE_K);
                if (operand.extent(i) > 0)
                    matrix.load(map, target, words * inner, Operand::IS_MN_MAJOR ? k : mn, full);
            }
        }
    }

    // What lies before a row in its first piece is never used, and never in another allocation.
    void by_cp_async(Panel *panels, Overhang *overhangs, uint32 k) const {
        const int top = top_row(), piece = own_piece();
        char *target = panels->piece(top, piece);
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
            if (operand.extent(panel) <= 0) continue;
            const Source<Element> from = operand.source(panel, k);
            const int skew = METHOD == REALIGNED ? from.skew() : 0;
            const auto [line, start] = Operand::template in_source<16>(top, 0);
            const Element *row = from.first - skew + (KEEPS_ROWS ? 0 : line * from.pitch) + start,
                          *first = row + PIECE * piece;
            if (METHOD == REALIGNED && piece < 4) {
                const int rest = 2 * max(min(from.length, 64) + skew - 64, 0);
                cp_async<16>(reinterpret_cast<char *>(&overhangs[panel][top + 16 * piece]),
                             reinterpret_cast<const char *>(row + 16 * piece * from.pitch + 64),
                             top + 16 * piece < from.rows ? rest : 0);
            }
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const auto [below, after] = Operand::template in_source<16>(0, 16 * i);
                const int64 offset = KEEPS_ROWS ? offsets[KEEPS_ROWS * (4 * panel + i)]
                                                : (below * from.pitch + after) * sizeof(Element);
                const bool exists = KEEPS_ROWS ? !(offset & NOWHERE) : line + below < from.rows;
                const int rest = from.length + skew - start - after - PIECE * piece;
                cp_async<16>(target + (4 * panel + i) * sizeof(Panel) / 4,
                             reinterpret_cast<const char *>(first) + (offset & ~NOWHERE),
                             exists ? sizeof(Element) * min(max(rest, 0), PIECE) : 0);
            }
        }
    }

    // Neighbouring threads take neighbours in a row, so they coalesce whatever their alignment.
    template <bool IS_UNROLLED> void by_elements(Panel *panels, uint32 k) const {
        constexpr int STEP = 128 / TILE_K;
        const uint32 top = thread() / TILE_K, column = thread() % TILE_K;
#pragma unroll 1
        for (int panel = 0; panel < PANELS; ++panel) {
            if (operand.extent(panel) <= 0) continue;
            const Source<Element> from = operand.source(panel, k);
            const auto [line, start] = Operand::template in_source<STEP>(top, 0);
            const Element *first = from.first + (Indices::present ? 0 : line * from.pitch) +
                                   (start + column) * from.step;
            const int rows = from.rows - line, length = from.length - start - column;
            repeat<64 / STEP, IS_UNROLLED>([&](int i) {
                const uint32 more = STEP * i;
                const auto [below, after] = Operand::template in_source<STEP>(0, more);
                const int row = Indices::present ? operand.gathered(panel, top + more) : below;
                char *target = panels[panel].piece(top + more % 8, column / PIECE) +
                               more / 8 * 8 * 128 + column % PIECE * sizeof(Element);
                cp_async_if(row >= 0 & below < rows & after < length, target,
                            first + row * from.pitch + after * from.step);
            });
        }
    }

    // The same for 16-bit elements, two to a thread.
    void by_registers(Panel *panels, uint32 k) const {
#pragma unroll 1
        for (int panel = 0; panel < PANELS; ++panel) {
            if (operand.extent(panel) <= 0) continue;
            const Source<Element> from = operand.source(panel, k);
            const int top = thread() / 32, column = 2 * lane();
            uint16 found[16][2];
#pragma unroll
            for (int i = 0; i < 16; ++i) {
                const int place = 4 * i + top;
                const int row = Indices::present ? operand.gathered(panel, place) : place;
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

    // Whether this k-tile takes cp.async, for which its barrier must wait.
    bool copies(uint32 k) const {
        return ALWAYS_COPIES || (COPIES && operand.work.end - k < TILE_K);
    }

    // Whatever needs no registers is started first.
    void start(Panel *panels, const TensorMaps &maps, uint32 k, Barrier &full,
               Overhang *overhangs = nullptr) const {
        if constexpr (METHOD == TMA)
            if (!copies(k)) return by_tma(panels, maps, k, full);
        if constexpr (COPIES && METHOD != CP_ASYNC && A::bits > 16)
            by_elements<METHOD == SCALAR>(panels, k);
        else if constexpr (COPIES) by_cp_async(panels, overhangs, k);
    }
    void complete(Panel *panels, uint32 k) const {
        if constexpr (BY_REGISTERS) by_registers(panels, k);
    }

    static void prefetch(const TensorMaps &maps) {
        if constexpr (METHOD == TMA) (AXIS ? maps.b : maps.a).prefetch();
        if constexpr (METHOD == TMA && Operand::HAS_UP) maps.b_up.prefetch();
    }
    // A thread must outlast its copies.
    static void close() {
        if constexpr (COPIES) asm volatile("cp.async.wait_all;" ::: "memory");
    }
};

// A producer's walk over its block's k-tiles. `load` gets both loaders, and where in K it is.
template <class S, class LoaderOfA, class LoaderOfB>
void each_k_tile(const auto &args, const TensorMaps &maps, auto load) {
    LoaderOfA::prefetch(maps), LoaderOfB::prefetch(maps);
    pdl_wait();
    S::each_tile(args, [&](const S::Args &args, const S::Work &work) {
        const LoaderOfA a({args, work});
        const LoaderOfB b({args, work});
#pragma unroll 1
        for (uint32 n = work.first; n < work.last; ++n) load(a, b, work.start + n * S::TILE.k);
    });
    LoaderOfA::close(), LoaderOfB::close();
}

} // namespace blasplan
