// From codes to weights, in registers: two at a time in the inputs' own type, or each in float32.

#pragma once

#include "gemm/mixed_input/codes.cuh"

namespace blasplan {

// Every consumer calls this before the first stage. Each lane has its own copy of each pair.
template <class L> void fill_table() {
    const float *levels = L::W::levels();
    auto &table = L::storage().table;
    if constexpr (L::HAS_PAIR_TABLE) {
        float level = 0;
#pragma unroll
        for (int code = 0; code < 16; ++code)
            if (threadIdx.x % 16 == code) level = levels[code] / L::VALUE_UNIT;
        for (uint32 i = threadIdx.x; i < 256 * 8; i += 32 * L::CONSUMERS) {
            const float low = __shfl_sync(~0u, level, i / 8 % 16);
            const uint32 pair = Pair<typename L::Input>::of(low, __shfl_sync(~0u, level, i / 128));
            reinterpret_cast<uint4 *>(table)[i] = {pair, pair, pair, pair};
        }
    } else if (threadIdx.x < 16) {
        table[threadIdx.x] = word_of(levels[threadIdx.x]);
    }
    sync_consumers<L::CONSUMERS>();
}

template <class L> struct WeightRow : CodeRow<L> {
    using Base = CodeRow<L>;
    using Base::Base, Base::loaded, Base::codes, Base::word;
    using W = L::W;
    using Input = L::Input;
    static constexpr Coding CODING = W::CODES.coding;
    static constexpr int BITS = W::CODES.bits, FLIP = W::CODES.flip, WORDS = L::C.group_words;

    // Two values, each plus ORIGIN.
    float2 single_values(int step, int pair) const {
        if constexpr (CODING == E5M2 || (CODING == E4M3 && __CUDA_ARCH__ >= 890)) {
            const uint16 two = loaded[0][step][pair];
            uint32 halves = __byte_perm(two, 0, 0x1404);
            if constexpr (CODING == E4M3)
                asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(two));
            return {widen(float16{uint16(halves)}), widen(float16{uint16(halves >> 16)})};
        }
        const uint32 four = codes(step) ^ 0x01010101u * FLIP;
        const auto value = [&](int j) {
            constexpr float magic = L::magic();
            if constexpr (CODING == INTEGERS)
                return from_word(__byte_perm(four, in_register(word_of(magic)), 0x7404 + 16 * j));
            else return W::value_of(four >> 8 * j & 255, (const float *)L::storage().table);
        };
        return {value(2 * pair), value(2 * pair + 1)};
    }

    // Two weights, as `dequantize` has them before it rounds.
    float2 singles(int step, int pair) const {
        const auto weight = [&](float value) {
            if constexpr (!W::Scale::present) return value - L::ORIGIN;
            const float scale = from_word(word(step, pair, 0));
            const float offset = WORDS > 1 ? from_word(word(step, pair, 1)) : 0;
            if constexpr (W::HAS_MINIMA) return fmaf(value - L::ORIGIN, scale, offset);
            else return (value - L::ORIGIN - offset) * scale;
        };
        const float2 two = single_values(step, pair);
        return {weight(two.x), weight(two.y)};
    }

    // A dot product of bytes turns two codes into the address of their entry.
    uint32 paired_levels(int step, int pair) const {
        const uint32 own = in_shared(&L::storage().table[lane()]);
        uint32 entry;
#define DOT(form, x, y)                                                                            \
    asm(form ".u32.u32 %0, %1, %2, %3;" : "=r"(entry) : "r"(x), "r"(y), "r"(own))
        if constexpr (W::template PlaneAt<0>::run == 1)
            DOT("dp4a", loaded[0][step][pair], 128 << 8 * in_quad());
        else if (pair == 0) DOT("dp2a.lo", 128 | 2048 << 16, codes(step));
        else DOT("dp2a.hi", 128 | 2048 << 16, codes(step));
        return read_shared<uint32>(entry);
    }

    // Counted in VALUE_UNIT, from the group's value that is nearest to zero.
    uint32 paired_integers(int step, int pair) const {
        constexpr uint32 magic = constant_pair<Input>(L::magic()),
                         negate = constant_pair<Input>(-1);
        constexpr uint32 unit = constant_pair<Input>(1 / L::VALUE_UNIT);
        constexpr uint32 origin = constant_pair<Input>(-L::ORIGIN / L::VALUE_UNIT);
        uint32 two = BITS == 8 ? loaded[0][step][pair] : codes(step);
        two = __byte_perm(two, in_register(magic), BITS < 8 && pair ? 0x5352 : 0x5150);
        if constexpr (L::IS_TOO_WIDE) {
            uint32 highest = two & 0xff80ff80;
            if constexpr (!FLIP) // that and a flip of the bit, in one instruction
                asm("lop3.b32 %0, %1, 0xff80ff80, %2, 0x6a;"
                    : "=r"(highest)
                    : "r"(two), "r"(in_register(0x800080)));
            two = Pair<Input>::fma(highest, negate, two & 0xff7fff7f);
        } else {
            two ^= 0x10001 * FLIP;
        }
        if constexpr (WORDS > 1) return Pair<Input>::fma(two, unit, word(step, pair, 1));
        else return origin ? Pair<Input>::fma(two, unit, origin) : two;
    }

    // Two weights as inputs.
    uint32 paired(int step, int pair) const {
        if constexpr (!L::C.is_paired) {
            const float2 two = singles(step, pair);
            return Pair<Input>::of(two.x, two.y);
        } else {
            uint32 values;
            if constexpr (L::HAS_PAIR_TABLE) values = paired_levels(step, pair);
            else values = paired_integers(step, pair);
            if constexpr (WORDS == 0) return values;
            const uint32 scale = word(step, pair, 0);
            if constexpr (WORDS == 1) return Pair<Input>::multiply(values, scale);
            else return Pair<Input>::fma(values, twice<0>(scale), twice<1>(scale));
        }
    }
};

using Fragment = uint32[4];

// A lane's two rows of a stage.
template <class L> struct Decoder {
    WeightRow<L> rows[2];

    Decoder(uint32 stage) : rows{{stage, 0}, {stage, 1}} {}

    void fetch(int first, int count) {
#pragma unroll
        for (int step = first; step < first + count; ++step)
            if (step < L::TILE_K / 16) rows[0].fetch(step), rows[1].fetch(step);
    }
    void decode(Fragment &fragment, int step) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) fragment[i] = rows[i % 2].paired(step, i / 2);
    }
};

} // namespace blasplan
