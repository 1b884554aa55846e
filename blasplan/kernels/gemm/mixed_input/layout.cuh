// The block's warps and its shared memory.

#pragma once

#include "common/format.cuh"
#include "common/mma.cuh"
#include "common/pairs.cuh"
#include "gemm/tma.cuh"

namespace blasplan {

struct MixedInputConfig {
    Instruction instruction;
    int k_groups;       // of consumer warps; each takes every k_groups-th stage
    int loaders;        // of weights, which likewise take the stages in turn
    int loader_warps;   // in each of those
    int a_warps;        // that load activations
    int used_rows;      // of the tile, at most; FMA computes no others
    int row_step;       // wgmma multiplies a tile's rows rounded up to this, which may be all
    int least_rows;     // and no fewer than these
    int stages;         // of weights, each of one k-tile
    int a_stages, a_k;  // of activations, which have a pipeline of their own if a_k is less
    bool a_by_tma, codes_by_tma;
    bool is_paired;     // weights are dequantized in 16 bits, two at a time, and else in float32
    int group_k;        // that shares a scale, within a k-tile
    int group_words;    // that stand for a group's scale and zero point
    int code_pitch, scale_pitch; // the bytes from one row to the next
    int large_value;    // a power of two that a block's largest value reaches, and not far beyond
};

constexpr int K_BLOCK = 64; // that is dequantized, and then multiplied, at a time

template <class S, MixedInputConfig CONFIG, class Activations, class Weights> struct Layout {
    using Scheduler = S;
    using Args = S::Args;
    using Work = S::Work;
    using A = Activations;
    using W = Weights;
    using Input = A::Type; // in which both are multiplied
    static constexpr MixedInputConfig C = CONFIG;
    static constexpr int TILE_M = S::TILE.m, TILE_N = S::TILE.n, TILE_K = S::TILE.k;
    static constexpr int COLUMNS = S::COLUMNS, HALVES = TILE_N / COLUMNS;
    static constexpr int WARPS = TILE_N / 16, CONSUMERS = C.k_groups * WARPS;
    static constexpr int GROUPS = TILE_K / C.group_k, PANEL_K = 128 / sizeof(Input);
    static constexpr bool HAS_PAIR_TABLE = C.is_paired && W::CODES.coding == LEVELS;
    static constexpr bool HAS_A_PIPELINE = C.a_k < TILE_K;
    static constexpr int ROW_STEPS = TILE_M / C.row_step;

    using Panel = Swizzled<TILE_M>; // of activations

    struct Storage {
        Panel a[C.a_stages][C.a_k / PANEL_K];
        char codes[C.stages][TILE_N][C.code_pitch];
        char scales[C.scale_pitch ? C.stages * TILE_N : 16][C.scale_pitch ? C.scale_pitch : 1];
        uint32 table[HAS_PAIR_TABLE ? 256 * 32 : 16];
        Pipeline<C.stages> weights;
        Pipeline<C.a_stages> activations;
    };
    static Storage &storage() { return shared<Storage>(); }

    // A thread's number in its loader.
    static uint32 in_loader() { return (threadIdx.x - 32 * CONSUMERS) % (32 * C.loader_warps); }

    static uint32 row_steps(const Work &work) {
        return ROW_STEPS > 1 ? (work.rows + C.row_step - 1) / C.row_step : 1;
    }

    // Under a gate, a stage has some rows of the first half, then the same of the second.
    static int half_of(uint32 row) { return HALVES > 1 && row >= COLUMNS; }
    static uint32 column_of(uint32 row) { return row - half_of(row) * COLUMNS; }

    // Rows of codes are swizzled if they have 128 bytes, and else they are padded.
    static uint32 place_of_code(uint32 row, uint32 byte) {
        return C.code_pitch == 128 ? (byte & ~15 ^ row % 8 * 16) + byte % 16 : byte;
    }

    // A code in the low bits of this number's mantissa counts in ones. float32 takes it in its
    // second byte.
    static constexpr float magic() {
        if constexpr (C.is_paired) return MAGIC<Input>;
        else return 32768;
    }
    // bfloat16 has no room for 8 bits, so there the highest is taken off as a second number.
    static constexpr bool IS_TOO_WIDE = C.is_paired && same<Input, bfloat16> && W::CODES.bits == 8;
    // What the decoder has for the value 0, before it takes a group's zero point off.
    static constexpr float ORIGIN =
        W::CODES.coding != INTEGERS ? 0 : W::CODES.bias + (IS_TOO_WIDE ? -128 : magic());
    // In float16, values are counted in this, so that a scale is no fainter than its weights.
    static constexpr float VALUE_UNIT =
        same<Input, float16> && W::Scale::present ? C.large_value : 1;
};

} // namespace blasplan
