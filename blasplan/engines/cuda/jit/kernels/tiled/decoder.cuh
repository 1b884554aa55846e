// Weights from a stage to registers, in the layout of the tensor cores' first operand: of each 16
// terms of a row, lane t of a quad has 2t, 2t + 1, 2t + 8 and 2t + 9.

inline uint32 in_quad() { return threadIdx.x % 4; }

template <class T> T read_shared(const char *address) { return *reinterpret_cast<const T *>(address); }

// Arithmetic on pairs of inputs.
inline uint32 fma_pair(uint32 x, uint32 y, uint32 z) {
    if constexpr (same<Input, float16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
    else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
    return x;
}
inline uint32 multiply_pair(uint32 x, uint32 y) { return fma_pair(x, y, 0x80008000); }
inline uint32 subtract_pair(uint32 x, uint32 y) {
    return fma_pair(y, same<Input, float16> ? 0xbc00bc00 : 0xbf80bf80, x);
}
template <int HALF> uint32 twice(uint32 pair) {
    asm("{ .reg .b16 h<2>; mov.b32 {h0, h1}, %0; mov.b32 %0, {h%1, h%1}; }" : "+r"(pair) : "n"(HALF));
    return pair;
}

// Every consumer calls this, before the first stage.
inline void fill_table() {
    if constexpr (HAS_PAIR_TABLE) {
        float level = 0;
#pragma unroll
        for (int code = 0; code < 16; ++code)
            if (threadIdx.x % 16 == code) level = LEVELS[code] / LEVEL_UNIT;
        for (uint32 i = threadIdx.x; i < 256 * 8; i += CONSUMERS) {
            const uint32 pair = pair_of(__shfl_sync(~0u, level, i / 8 % 16), __shfl_sync(~0u, level, i / 128));
            reinterpret_cast<uint4 *>(shared().table)[i] = {pair, pair, pair, pair};
        }
    } else if constexpr (CODING == LEVELLED) {
        if (threadIdx.x < 16) shared().table[threadIdx.x] = word_of(LEVELS[threadIdx.x]);
    }
    if constexpr (CODING == LEVELLED) sync_consumers();
}

// One row of a stage. `step` counts its terms in sixteens.
struct WeightRow {
    const char *bytes, *scales;

    WeightRow(uint32 slot, uint32 row)
        : bytes(shared().codes[slot][row]), scales(shared().scales[SCALE_PITCH ? slot * TILE_N + row : 0]) {}

    // One plane's bits of the lane's four codes, each in its byte, with other bits around them.
    template <class P> uint32 plane(int step) const {
        const char *first = bytes + P::byte(16 * step);
        if constexpr (P::run > 1 || P::bits == 8) {
            const char *own = first + 2 * in_quad();
            const uint32 four = __byte_perm(read_shared<uint16>(own), read_shared<uint16>(own + 8), 0x5410);
            const int shift = P::shift(16 * step) - P::low;
            return shift > 0 ? four >> shift : four << -shift;
        } else if constexpr (P::bits == 4) {
            const uint2 eight = read_shared<uint2>(first);
            const uint32 doubled = __byte_perm(eight.x, eight.y, 0x4400 + 0x1111 * in_quad());
            return doubled & 0x00ff00ff | doubled >> 4 & 0xff00ff00;
        } else {
            const uint32 own = read_shared<uint32>(first - 2 * (step % 2)) >> 2 * in_quad() & 0x03030303;
            return __byte_perm(own, 0, step % 2 ? 0x4342 : 0x4140) * (0x81 << P::low);
        }
    }

    uint32 codes(int step) const {
        uint32 four = 0;
        unrolled<PLANES>([&](auto p) {
            using P = Plane<p>;
            four |= plane<P>(step) & 0x01010101u * ((1 << P::bits) - 1 << P::low);
        });
        return four;
    }

    // Word `i` of the group that one of the lane's two pairs lies in.
    uint32 word(int step, int pair, int i) const {
        constexpr int each = SLAB > GROUP ? SLAB / GROUP * GROUP_WORDS : GROUP_WORDS ? GROUP_WORDS : 1;
        constexpr int count = each < 4 ? each : 4;
        struct alignas(4 * count) Words {
            uint32 words[count];
        };
        const int at = (16 * step + 8 * pair) / GROUP * GROUP_WORDS + i;
        return reinterpret_cast<const Words *>(scales)[at / count].words[at % count];
    }

    // Two values, each plus ORIGIN.
    float2 values(int step, int pair) const {
        if constexpr (CODING == E5M2 || (CODING == E4M3 && __CUDA_ARCH__ >= 890)) {
            const uint16 two = read_shared<uint16>(bytes + 16 * step + 8 * pair + 2 * in_quad());
            uint32 halves = __byte_perm(two, 0, 0x1404);
            if constexpr (CODING == E4M3) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(two));
            return {widen(float16{uint16(halves)}), widen(float16{uint16(halves >> 16)})};
        }
        const uint32 four = codes(step) ^ 0x01010101u * CODE_FLIP;
        const auto value = [&](int j) {
            if constexpr (CODING == INTEGERS)
                return from_word(__byte_perm(four, word_of(CARRIER), CODE_BITS < 8 ? 0x7044 + (j << 8) : 0x7404 + (j << 4)));
            else return value_of_code(four >> 8 * j & 255, reinterpret_cast<const float *>(shared().table));
        };
        return {value(2 * pair), value(2 * pair + 1)};
    }

    // Two weights, as `dequantize` has them before it rounds.
    float2 singles(int step, int pair) const {
        const auto weight = [&](float value) {
            if constexpr (!SCALE::present) return value - ORIGIN;
            const float scale = from_word(word(step, pair, 0));
            const float offset = GROUP_WORDS > 1 ? from_word(word(step, pair, 1)) : 0;
            if constexpr (ONE_STEP) return fmaf(value, scale, offset);
            if constexpr (HAS_MINIMA) return fmaf(value - ORIGIN, scale, offset);
            if constexpr (ZERO::present && ZERO::bits == 8) return (value - (ORIGIN + offset)) * scale;
            return (value - ORIGIN - offset) * scale;
        };
        const float2 two = values(step, pair);
        return {weight(two.x), weight(two.y)};
    }

    uint32 paired_values(int step, int pair) const {
        if constexpr (HAS_PAIR_TABLE) {
            const uint32 bank = 4 * (threadIdx.x % 32);
            uint32 at;
            if constexpr (Plane<0>::run == 1) {
                const uint4 block = read_shared<uint4>(bytes + step / 2 * 16);
                const uint32 words[] = {block.x, block.y, block.z, block.w};
                asm("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(at) : "r"(words[step % 2 * 2 + pair]), "r"(128 << 8 * in_quad()), "r"(bank));
            } else if (pair == 0) {
                asm("dp2a.lo.u32.u32 %0, %1, %2, %3;" : "=r"(at) : "r"(128 | 2048 << 16), "r"(codes(step)), "r"(bank));
            } else {
                asm("dp2a.hi.u32.u32 %0, %1, %2, %3;" : "=r"(at) : "r"(128 | 2048 << 16), "r"(codes(step)), "r"(bank));
            }
            return read_shared<uint32>(reinterpret_cast<const char *>(shared().table) + at);
        } else {
            constexpr uint32 carrier = same<Input, float16> ? 0x6400 : 0x4300;
            const uint32 origin = ZERO::present ? word(step, pair, 1) : 0x10001 * (carrier + CODE_BIAS);
            return subtract_pair(__byte_perm(codes(step), carrier, pair ? 0x5352 : 0x5150), origin);
        }
    }

    // Two weights as inputs.
    uint32 pair(int step, int pair) const {
        if constexpr (PAIRED) {
            const uint32 values = paired_values(step, pair), scale = word(step, pair, 0);
            if constexpr (!SPLIT_SCALE) return multiply_pair(values, scale);
            else return fma_pair(values, twice<0>(scale), multiply_pair(values, twice<1>(scale)));
        } else {
            const float2 two = singles(step, pair);
            return pair_of(two.x, two.y);
        }
    }
};
