// Weights from a stage to registers, in the layout of the tensor cores' first operand: of each 16
// terms of a row, lane t of a quad has 2t, 2t + 1, 2t + 8 and 2t + 9.

inline uint32 in_quad() { return threadIdx.x % 4; }

template <class T> T read_shared(uint32 address, int offset = 0) {
    return *reinterpret_cast<const T *>(static_cast<const char *>(__cvta_shared_to_generic(address)) + offset);
}

// Else the constant is the instruction's one immediate, and its other constant is made anew each time.
inline uint32 in_register(uint32 constant) { return constant + blockIdx.z; }

// Arithmetic on pairs of inputs.
inline uint32 fma_pair(uint32 x, uint32 y, uint32 z) {
    if constexpr (same<Input, float16>) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(x) : "r"(x), "r"(y), "r"(z));
    else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(x) : "r"(x), "r"(y), "r"(z));
    return x;
}
inline uint32 multiply_pair(uint32 x, uint32 y) { return fma_pair(x, y, 0x80008000); }
// A pair of a number that the inputs hold exactly.
constexpr uint32 constant_pair(float x) {
    if (x == 0) return 0;
    constexpr int digits = same<Input, float16> ? 10 : 7;
    int exponent = same<Input, float16> ? 15 : 127;
    float size = x < 0 ? -x : x;
    for (; size >= 2; size /= 2) ++exponent;
    for (; size < 1; size *= 2) --exponent;
    return 0x10001u * ((x < 0) << 15 | exponent << digits | int((size - 1) * (1 << digits)));
}
template <int HALF> uint32 twice(uint32 pair) {
    asm("{ .reg .b16 h<2>; mov.b32 {h0, h1}, %1; mov.b32 %0, {h%2, h%2}; }" : "=r"(pair) : "r"(pair), "n"(HALF));
    return pair;
}

// Every consumer calls this, before the first stage.
inline void fill_table() {
    if constexpr (HAS_PAIR_TABLE) {
        float level = 0;
#pragma unroll
        for (int code = 0; code < 16; ++code)
            if (threadIdx.x % 16 == code) level = LEVELS[code] / VALUE_UNIT;
        for (uint32 i = threadIdx.x; i < 256 * 8; i += CONSUMERS) {
            const uint32 pair = pair_of(__shfl_sync(~0u, level, i / 8 % 16), __shfl_sync(~0u, level, i / 128));
            reinterpret_cast<uint4 *>(shared().table)[i] = {pair, pair, pair, pair};
        }
    } else if constexpr (CODING == LEVELLED) {
        if (threadIdx.x < 16) shared().table[threadIdx.x] = word_of(LEVELS[threadIdx.x]);
    }
    if constexpr (CODING == LEVELLED) sync_consumers();
}

// The first of a lane's weight rows. It has one in each of its warp's eights.
inline uint32 first_row() { return threadIdx.x / 32 % TEAM_WARPS * PER_WARP * 16 + lane() / 4; }

// One of a lane's rows of a stage. `step` counts its terms in sixteens.
struct WeightRow {
    uint32 first;  // the address of the lane's first row, from which the rest are constants
    const char *scales;
    int further;

    WeightRow(uint32 slot, int eight)
        : first(in_shared(shared().codes[slot][first_row()]) + place_of_code(lane() / 4, 0)),
          scales(shared().scales[SCALE_PITCH ? slot * TILE_N + first_row() : 0] + 8 * eight * SCALE_PITCH),
          further(8 * eight) {}

    template <class T> T read(int byte, uint32 own = 0) const {
        if constexpr (PITCH != 128) return read_shared<T>(first + own, byte + further * PITCH);
        else return read_shared<T>(first + own ^ byte & ~15, byte % 16 + further * PITCH);
    }
    // Of 16 bytes that each belong to one term, the two for one of the lane's pairs.
    uint16 two_bytes(int byte, int pair) const { return read<uint16>(byte + 8 * pair, 2 * in_quad()); }

    // One plane's bits of the lane's four codes, each in its byte, with other bits around them.
    template <class P> uint32 plane(int step) const {
        const int byte = P::byte(16 * step);
        if constexpr (P::run > 1 || P::bits == 8) {
            const uint32 four = __byte_perm(two_bytes(byte, 0), two_bytes(byte, 1), 0x5410);
            const int shift = P::shift(16 * step) - P::low;
            return shift > 0 ? four >> shift : four << -shift;
        } else if constexpr (P::bits == 4) {
            const uint2 eight = read<uint2>(byte);
            const uint32 doubled = __byte_perm(eight.x, eight.y, 0x4400 + 0x1111 * in_quad());
            return doubled & 0x00ff00ff | doubled >> 4 & 0xff00ff00;
        } else {
            const uint32 own = read<uint32>(byte - 2 * (step % 2)) >> 2 * in_quad() & 0x03030303;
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
            const uint16 two = two_bytes(16 * step, pair);
            uint32 halves = __byte_perm(two, 0, 0x1404);
            if constexpr (CODING == E4M3) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(two));
            return {widen(float16{uint16(halves)}), widen(float16{uint16(halves >> 16)})};
        }
        const uint32 four = codes(step) ^ 0x01010101u * CODE_FLIP;
        const auto value = [&](int j) {
            if constexpr (CODING == INTEGERS)
                return from_word(__byte_perm(four, in_register(word_of(CARRIER)), 0x7404 + (j << 4)));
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
            if constexpr (HAS_MINIMA) return fmaf(value - ORIGIN, scale, offset);
            if constexpr (ZERO::present && ZERO::bits == 8) return (value - (ORIGIN + offset)) * scale;
            return (value - ORIGIN - offset) * scale;
        };
        const float2 two = values(step, pair);
        return {weight(two.x), weight(two.y)};
    }

    uint32 paired_values(int step, int pair) const {
        if constexpr (HAS_PAIR_TABLE) {
            const uint32 bank = in_shared(&shared().table[threadIdx.x % 32]);
            uint32 entry;
            if constexpr (Plane<0>::run == 1) {
                const uint4 block = read<uint4>(step / 2 * 16);
                const uint32 words[] = {block.x, block.y, block.z, block.w};
                asm("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(entry) : "r"(words[step % 2 * 2 + pair]), "r"(128 << 8 * in_quad()), "r"(bank));
            } else if (pair == 0) {
                asm("dp2a.lo.u32.u32 %0, %1, %2, %3;" : "=r"(entry) : "r"(128 | 2048 << 16), "r"(codes(step)), "r"(bank));
            } else {
                asm("dp2a.hi.u32.u32 %0, %1, %2, %3;" : "=r"(entry) : "r"(128 | 2048 << 16), "r"(codes(step)), "r"(bank));
            }
            return read_shared<uint32>(entry);
        } else {
            constexpr uint32 carrier = constant_pair(CARRIER), unit = constant_pair(1 / VALUE_UNIT);
            constexpr uint32 origin = constant_pair(-ORIGIN / VALUE_UNIT), minus_one = constant_pair(-1);
            uint32 two = CODE_BITS == 8 ? two_bytes(16 * step, pair) : codes(step);
            two = __byte_perm(two, in_register(carrier), CODE_BITS < 8 && pair ? 0x5352 : 0x5150);
            if constexpr (TOO_WIDE) {
                uint32 highest = two & 0xff80ff80;
                if constexpr (!CODE_FLIP)  // that and the flip, in one instruction
                    asm("lop3.b32 %0, %1, 0xff80ff80, %2, 0x6a;" : "=r"(highest) : "r"(two), "r"(in_register(0x800080)));
                two = fma_pair(highest, minus_one, two & 0xff7fff7f);
            } else {
                two ^= 0x10001 * CODE_FLIP;
            }
            if constexpr (GROUP_WORDS > 1) return fma_pair(two, unit, word(step, pair, 1));
            else return origin ? fma_pair(two, unit, origin) : two;
        }
    }

    // Two weights as inputs.
    uint32 pair(int step, int pair) const {
        if constexpr (!PAIRED) {
            const float2 two = singles(step, pair);
            return pair_of(two.x, two.y);
        } else if constexpr (!SCALE::present) {
            return paired_values(step, pair);
        } else {
            const uint32 values = paired_values(step, pair), scale = word(step, pair, 0);
            if constexpr (GROUP_WORDS == 1) return multiply_pair(values, scale);
            else return fma_pair(values, twice<0>(scale), twice<1>(scale));
        }
    }
};
