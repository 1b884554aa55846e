// From codes to weights, in registers: two at a time in the inputs' own type, or each in float32.

// Every consumer calls this before the first stage. Each pair of levels is there once for each
// lane.
inline void fill_table() {
    if constexpr (HAS_PAIR_TABLE) {
        float level = 0;
#pragma unroll
        for (int code = 0; code < 16; ++code)
            if (threadIdx.x % 16 == code) level = LEVELS[code] / VALUE_UNIT;
        for (uint32 i = threadIdx.x; i < 256 * 8; i += CONSUMERS) {
            const float low = __shfl_sync(~0u, level, i / 8 % 16);
            const uint32 pair = pair_of(low, __shfl_sync(~0u, level, i / 128));
            reinterpret_cast<uint4 *>(shared().table)[i] = {pair, pair, pair, pair};
        }
    } else if constexpr (CODING == LEVELLED) {
        if (threadIdx.x < 16) shared().table[threadIdx.x] = word_of(LEVELS[threadIdx.x]);
    }
    if constexpr (CODING == LEVELLED) sync_consumers();
}

struct WeightRow : CodeRow {
    using CodeRow::CodeRow;

    // Two values, each plus ORIGIN.
    float2 single_values(int step, int pair) const {
        if constexpr (CODING == E5M2 || (CODING == E4M3 && __CUDA_ARCH__ >= 890)) {
            const uint16 two = loaded[0][step][pair];
            uint32 halves = __byte_perm(two, 0, 0x1404);
            if constexpr (CODING == E4M3)
                asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(two));
            return {widen(float16{uint16(halves)}), widen(float16{uint16(halves >> 16)})};
        }
        const uint32 four = codes(step) ^ 0x01010101u * CODE_FLIP;
        const auto value = [&](int j) {
            if constexpr (CODING == INTEGERS)
                return from_word(__byte_perm(four, in_register(word_of(CARRIER)), 0x7404 + 16 * j));
            else return value_of_code(four >> 8 * j & 255, (const float *)shared().table);
        };
        return {value(2 * pair), value(2 * pair + 1)};
    }

    // Two weights, as `dequantize` has them before it rounds.
    float2 singles(int step, int pair) const {
        const auto weight = [&](float value) {
            if constexpr (!SCALE::present) return value - ORIGIN;
            const float scale = from_word(word(step, pair, 0));
            const float offset = GROUP_WORDS > 1 ? from_word(word(step, pair, 1)) : 0;
            if constexpr (HAS_MINIMA) return fmaf(value - ORIGIN, scale, offset);
            else return (value - ORIGIN - offset) * scale;
        };
        const float2 two = single_values(step, pair);
        return {weight(two.x), weight(two.y)};
    }

    // A dot product of bytes turns two codes into the address of their entry.
    uint32 paired_levels(int step, int pair) const {
        const uint32 own = in_shared(&shared().table[lane()]);
        uint32 entry;
#define DOT(form, x, y)                                                                            \
    asm(form ".u32.u32 %0, %1, %2, %3;" : "=r"(entry) : "r"(x), "r"(y), "r"(own))
        if constexpr (Plane<0>::run == 1) DOT("dp4a", loaded[0][step][pair], 128 << 8 * in_quad());
        else if (pair == 0) DOT("dp2a.lo", 128 | 2048 << 16, codes(step));
        else DOT("dp2a.hi", 128 | 2048 << 16, codes(step));
        return read_shared<uint32>(entry);
    }

    // Counted in VALUE_UNIT, from the group's value that is nearest to zero.
    uint32 paired_integers(int step, int pair) const {
        constexpr uint32 carrier = constant_pair(CARRIER), unit = constant_pair(1 / VALUE_UNIT);
        constexpr uint32 origin = constant_pair(-ORIGIN / VALUE_UNIT), negate = constant_pair(-1);
        uint32 two = CODE_BITS == 8 ? loaded[0][step][pair] : codes(step);
        two = __byte_perm(two, in_register(carrier), CODE_BITS < 8 && pair ? 0x5352 : 0x5150);
        if constexpr (TOO_WIDE) {
            uint32 highest = two & 0xff80ff80;
            if constexpr (!CODE_FLIP) // that and a flip of the bit, in one instruction
                asm("lop3.b32 %0, %1, 0xff80ff80, %2, 0x6a;"
                    : "=r"(highest)
                    : "r"(two), "r"(in_register(0x800080)));
            two = fma_pair(highest, negate, two & 0xff7fff7f);
        } else {
            two ^= 0x10001 * CODE_FLIP;
        }
        if constexpr (GROUP_WORDS > 1) return fma_pair(two, unit, word(step, pair, 1));
        else return origin ? fma_pair(two, unit, origin) : two;
    }

    // Two weights as inputs.
    uint32 paired(int step, int pair) const {
        if constexpr (!PAIRED) {
            const float2 two = singles(step, pair);
            return pair_of(two.x, two.y);
        } else {
            uint32 values;
            if constexpr (HAS_PAIR_TABLE) values = paired_levels(step, pair);
            else values = paired_integers(step, pair);
            if constexpr (GROUP_WORDS == 0) return values;
            const uint32 scale = word(step, pair, 0);
            if constexpr (GROUP_WORDS == 1) return multiply_pair(values, scale);
            else return fma_pair(values, twice<0>(scale), twice<1>(scale));
        }
    }
};

// A lane's two rows of a stage.
struct Weights {
    using Fragment = uint32[4];
    WeightRow rows[2];

    Weights(uint32 slot) : rows{{slot, 0}, {slot, 1}} {}

    void fetch(int first, int count) {
#pragma unroll
        for (int step = first; step < first + count; ++step)
            if (step < DEPTH / 16) rows[0].fetch(step), rows[1].fetch(step);
    }
    void decode(Fragment &fragment, int step) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) fragment[i] = rows[i % 2].paired(step, i / 2);
    }
};
