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

// By one warp.
template <class L>
void load_activations(const auto &args, const TensorMap &map, const auto &work, uint32 k,
                      uint32 stage, Barrier &full) {
    using A = L::A;
    auto &panels = L::storage().a[stage];
    if constexpr (L::C.a_by_tma) {
        if (!is_elected()) return;
        full.expect(sizeof(panels));
#pragma unroll
        for (int i = 0; i < L::C.a_k / L::PANEL_K; ++i)
            TmaMatrix<A>(args, work.corner)
                .load(map, &panels[i], k + i * L::PANEL_K, work.corner.index[0], full);
    } else {
        constexpr int64 size = sizeof(typename A::Type);
        const char *first = args.data[A::slot] + size * offset_of<A>(args, work.corner);
        copy_rows<16, L::TILE_M, L::C.a_k * size, 32>(
            lane(), work.rows, k * size, args.k * size,
            [&](uint32 row, int64 byte) { return first + row * size * A::stride(args, 0) + byte; },
            [&](uint32 row, uint32 byte) {
                return panels[byte / 128].piece(row, byte % 128 / 16);
            });
        full.expect_cp_async();
    }
}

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
