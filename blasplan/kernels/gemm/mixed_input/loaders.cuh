// Loading activations and codes: by TMA, or else by cp.async. Both leave zeros wherever a stage
// reaches past its array.

#pragma once

#include "gemm/mixed_input/layout.cuh"

namespace blasplan {

// SHARERS threads, of which this is number `own`, copy WIDTH bytes of ROWS rows, from byte `first`.
// Only `count` rows of `length` bytes exist.
template <int SIZE, int ROWS, int WIDTH, int SHARERS, class I>
void copy_rows(uint32 own, uint32 count, I first, I length, auto source, auto target) {
    constexpr int across = WIDTH / SIZE;
#pragma unroll SIZE < 4 ? 16 : 8
    for (int round = 0; round < (ROWS * across + SHARERS - 1) / SHARERS; ++round) {
        const uint32 piece = round * SHARERS + own, row = piece / across,
                     byte = piece % across * SIZE;
        if (ROWS * across % SHARERS && row >= ROWS) break;
        const bool exists = row < count && first + byte < length;
        cp_async<SIZE>(target(row, byte), exists ? source(row, first + byte) : source(0, I(0)),
                       exists ? min(length - first - byte, I(SIZE)) : 0);
    }
}

// A tile's rows of activations, by one warp.
template <class L> struct ConsecutiveRows {
    using A = L::A;

    ConsecutiveRows(const auto &, const auto &) {}

    static void load(const auto &args, const TensorMap &map, const auto &work, uint32 k,
                     uint32 stage, Barrier &full) {
        auto &panels = L::storage().a[stage];
        if constexpr (L::C.a_by_tma) {
            if (!is_elected()) return;
            full.expect(sizeof(panels) / L::ROW_STEPS * L::row_steps(work));
#pragma unroll
            for (int i = 0; i < L::C.a_k / L::PANEL_K * L::ROW_STEPS; ++i) {
                const int panel = i / L::ROW_STEPS, top = i % L::ROW_STEPS * L::C.row_step;
                if (i % L::ROW_STEPS < L::row_steps(work))
                    TmaMatrix<A>(args, work.corner)
                        .load(map, panels[panel].rows[top], k + panel * L::PANEL_K,
                              work.corner.index[0] + top, full);
            }
        } else {
            constexpr int64 size = sizeof(typename A::Type);
            const char *first = args.data[A::slot] + size * offset_of<A>(args, work.corner);
            copy_rows<16, L::TILE_M, L::C.a_k * size, 32>(
                lane(), work.rows, k * size, args.k * size,
                [&](uint32 row, int64 byte) {
                    return first + row * size * A::stride(args, 0) + byte;
                },
                [&](uint32 row, uint32 byte) {
                    return panels[byte / 128].piece(row, byte % 128 / 16);
                });
            full.expect_cp_async();
        }
    }
};

// The rows of activations that the indices name, by cp.async. Eight threads share each row of a
// panel. A row is whole pieces of 16 bytes, and its pitch has 32 bits.
template <class L, class Indices> struct GatheredRows {
    using A = L::A;
    static constexpr int THREADS = 32 * L::C.a_warps, STEP = THREADS / 8, COUNT = L::TILE_M / STEP;
    static constexpr int SIZE = sizeof(typename A::Type);
    int rows[COUNT]; // this thread's, or -1 for zeros

    static uint32 top() { return threadIdx.x % THREADS / 8; }

    // The last axis has the number of rows. Without a branch, all indices are in flight at once.
    GatheredRows(const auto &args, const auto &work) {
        int found[(L::TILE_M + 31) / 32];
#pragma unroll
        for (int i = 0; 32 * i < L::TILE_M; ++i) {
            const uint32 row = 32 * i + lane();
            const int64 at = work.corner.index[0] + min(row, work.rows - 1);
            const uint64 index = read<Indices, int64>(args, at * Indices::stride(args, 0));
            const bool exists = row < work.rows & index < args.axes[L::Args::RANK - 1].valid;
            found[i] = exists ? int(index) : -1;
        }
#pragma unroll
        for (int i = 0; i < COUNT; ++i)
            rows[i] = __shfl_sync(~0u, found[i * STEP / 32], i * STEP % 32 + top());
    }

    void load(const auto &args, const TensorMap &, const auto &work, uint32 k, uint32 stage,
              Barrier &full) const {
        const int pitch = A::stride(args, 0) * SIZE;
#pragma unroll
        for (int panel = 0; panel < L::C.a_k / L::PANEL_K; ++panel) {
            const uint32 own = k + panel * L::PANEL_K + lane() % 8 * (16 / SIZE);
            const auto *first = A::data(args) + own;
            const uint32 end = own < uint32(args.k) ? ~0u : 0; // of the rows that have this piece
#pragma unroll
            for (int i = 0; i < COUNT; ++i) {
                if (i * STEP / L::C.row_step >= L::row_steps(work)) break;
                char *target = L::storage().a[stage][panel].piece(top() + i * STEP % 8, lane() % 8);
                asm volatile("{ .reg .pred p; .reg .b64 at; setp.ge.u32 p, %2, %4;"
                             "mad.wide.s32 at, %2, %3, %1;"
                             "cp.async.cg.shared.global.L2::256B [%0], [at], 16, p; }" ::"r"(
                                 in_shared(target) + i * STEP / 8 * 8 * 128),
                             "l"(first), "r"(rows[i]), "r"(pitch), "r"(end));
            }
        }
        full.expect_cp_async();
    }
};

// By one loader.
template <class L> struct CodeLoader {
    using Codes = L::W::CodeArray;
    static constexpr int BITS = L::W::CODES.bits;
    static constexpr uint32 BYTES = L::TILE_K * BITS / 8; // of a row in a stage

    static void prefetch(const auto &args, const TensorMaps &maps, const auto &work,
                         uint32 k_tile) {
        if constexpr (L::C.codes_by_tma) {
            if (L::in_loader() >= 32 || !is_elected()) return;
#pragma unroll
            for (int half = 0; half < L::HALVES; ++half)
                TmaMatrix<Codes>(args, work.corner)
                    .prefetch(half ? maps.b_up : maps.b, k_tile * BYTES, work.corner.index[1]);
        }
    }

    static void load(const auto &args, const TensorMaps &maps, const auto &work, uint32 k_tile,
                     uint32 stage, Barrier &full) {
        auto &rows = L::storage().codes[stage];
        if constexpr (L::C.codes_by_tma) {
            if (L::in_loader() >= 32 || !is_elected()) return;
            full.expect(sizeof(rows));
#pragma unroll
            for (int half = 0; half < L::HALVES; ++half)
                TmaMatrix<Codes>(args, work.corner)
                    .load(half ? maps.b_up : maps.b, rows[half * L::COLUMNS], k_tile * BYTES,
                          work.corner.index[1], full);
        } else {
#pragma unroll 1
            for (int half = 0; half < L::HALVES; ++half) {
                const char *first =
                    args.data[Codes::slot + half] + offset_of<Codes>(args, work.corner);
                copy_rows<Codes::align, L::COLUMNS, BYTES, 32 * L::C.loader_warps>(
                    L::in_loader(), work.columns, k_tile * BYTES, uint32(args.k * BITS / 8),
                    [&](uint32 row, uint32 byte) {
                        return first + row * Codes::stride(args, 1) +
                               L::W::past_gaps(byte, Codes::stride(args, L::Args::K));
                    },
                    [&](uint32 row, uint32 byte) {
                        return &rows[half * L::COLUMNS + row][L::place_of_code(row, byte)];
                    });
            }
            if constexpr (Codes::align >= 4) full.expect_cp_async();
        }
    }
};

} // namespace blasplan
