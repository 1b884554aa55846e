// The loader of scales. Whatever their type and layout, it leaves GROUP_WORDS for each group of
// each row, in the form that decoder.cuh uses.

// This also brings the entries of the next stages to the L2 cache.
template <int SIZE> void load_piece(uint32 *x, const char *source) {
#define LOAD(form, targets, ...)                                                                   \
    asm volatile("ld.global.L2::256B." form " " targets : __VA_ARGS__ : "l"(source))
    if constexpr (SIZE == 1) LOAD("u8", "%0, [%1];", "=r"(x[0]));
    if constexpr (SIZE == 2) LOAD("u16", "%0, [%1];", "=r"(x[0]));
    if constexpr (SIZE == 4) LOAD("u32", "%0, [%1];", "=r"(x[0]));
    if constexpr (SIZE == 8) LOAD("v2.u32", "{%0, %1}, [%2];", "=r"(x[0]), "=r"(x[1]));
    if constexpr (SIZE == 16)
        LOAD("v4.u32", "{%0, %1, %2, %3}, [%4];", "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]));
}

// The entries of one row that a stage needs, as they were loaded: so nothing waits for them
// until they are used.
template <class Op, int ENTRY_BYTES> struct Entries {
    static constexpr int span = RECORD_BYTES ? BLOCK_COLUMNS : GROUP;
    static constexpr int bytes = DEPTH / span * ENTRY_BYTES, piece = Op::align;
    static constexpr int held = piece < 4 ? piece : 4; // the bytes in each word
    uint32 words[bytes / held];

    static const char *address(const Args &args, const Work &work, uint32 row, uint32 term) {
        const int64 *strides = args.strides[Op::slot];
        const int64 offset = offset_of<Op, 2>(args, work.corner) + block_of(term) * strides[RANK] +
                             weight_row(args, work, row) / BLOCK_ROWS * strides[1];
        return args.data[Op::slot] + offset * sizeof(typename Op::Type);
    }

    void load(const Args &args, const Work &work, uint32 row, uint32 stage) {
#pragma unroll
        for (int byte = 0; byte < bytes; byte += piece) {
            const uint32 term = stage * DEPTH + byte / ENTRY_BYTES * span;
            uint32 *found = words + byte / held;
#pragma unroll
            for (int i = 0; i < piece / held; ++i) found[i] = 0;
            if (has_row(work, row) && term < uint32(args.terms))
                load_piece<piece>(found, address(args, work, row, term) + byte % ENTRY_BYTES);
        }
    }

    static void prefetch(const Args &args, const Work &work, uint32 row, uint32 stage) {
        const char *first = address(args, work, row, stage * DEPTH);
        asm volatile("prefetch.global.L2 [%0];" ::"l"(first));
    }

    uint32 bits(int position, int width) const {
        if (width > 8 * held) return words[position / 8] | words[position / 8 + 1] << 8;
        return words[position / (8 * held)] >> position % (8 * held) & ~0u >> (32 - width);
    }

    float number(int group) const {
        const Unsigned<Op::bits / 8> code = bits(group * Op::bits, Op::bits);
        typename Op::Type element;
        memcpy(&element, &code, sizeof(element));
        return value_of<Op, float>(element);
    }
};

constexpr float CARRIER = PAIRED ? PAIR_CARRIER : 32768; // float32 takes a code in its second byte
// That of bfloat16 has no room for 8 bits, so there the highest is taken off as a second number.
constexpr bool TOO_WIDE = PAIRED && same<Input, bfloat16> && CODE_BITS == 8;
// What the decoder has for the value 0, before it takes a group's zero point off.
constexpr float ORIGIN = CODING != INTEGERS ? 0 : CODE_BIAS + (TOO_WIDE ? -128 : CARRIER);
// In float16, values are counted in this, so that a scale is no fainter than its weights.
constexpr float VALUE_UNIT = same<Input, float16> && SCALE::present ? LARGE_VALUE : 1;

struct RowScales {
    Entries<SCALE, RECORD_BYTES ? RECORD_BYTES : SCALE::bits / 8> scales;
    Entries<Either<ZERO::present, ZERO, Operand<float, 0, SAME, 4, false, false>>, ZERO::bits / 8>
        zeros;

    void load(const Args &args, const Work &work, uint32 row, uint32 stage) {
        scales.load(args, work, row, stage);
        if constexpr (ZERO::present) zeros.load(args, work, row, stage);
    }

    Scaling scaling(int group) const {
        if constexpr (RECORD_BYTES == 0) return {scales.number(group), 0};
        const int first = group / RECORD_PARTS * RECORD_BYTES * 8;
        return scaling_of(group % RECORD_PARTS, [&](int position, int width) {
            return scales.bits(first + position, width);
        });
    }

    void store(char *target, float global) const {
        uint32 four[4] = {};
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
            auto [scale, offset] = scaling(group);
            if constexpr (GLOBAL::present) scale *= global;
            scale = flip<CODES>(scale);
            if constexpr (ZERO::present) offset = flip<CODES>(zeros.number(group));
            uint32 *words = four + group * GROUP_WORDS % 4;
            if constexpr (!PAIRED) {
                words[0] = word_of(scale);
                if constexpr (GROUP_WORDS > 1) words[1] = word_of(offset);
            } else if constexpr (GROUP_WORDS == 1) {
                words[0] = pair_of(scale * VALUE_UNIT, scale * VALUE_UNIT);
            } else {
                // Counting from the value nearest to zero is exact, and leaves a remainder that is
                // no larger than any weight. So rounding that costs a weight none of its digits.
                constexpr float span = (1 << CODE_BITS) - 1;
                const float zero = ZERO::present ? offset : __fdividef(-offset, scale);
                const float code =
                    fmaf(__saturatef((zero + CODE_BIAS) * (1 / span)), span, WHOLE) - WHOLE;
                const float nearest = code - CODE_BIAS, origin = (ORIGIN + nearest) / -VALUE_UNIT;
                const float rest =
                    ZERO::present ? (nearest - zero) * scale : fmaf(nearest, scale, offset);
                words[0] = pair_of(scale * VALUE_UNIT, rest), words[1] = pair_of(origin, origin);
            }
            if ((group + 1) * GROUP_WORDS % 4 == 0 || group + 1 == GROUPS)
                reinterpret_cast<uint4 *>(target)[group * GROUP_WORDS / 4] = {four[0], four[1],
                                                                              four[2], four[3]};
        }
    }
};

// One crew's work on a stage. It holds as many rows at a time as its registers allow.
struct ScaleLoader {
    static constexpr int across = 32 * CREW;
    static constexpr int count = SCALE::present * (TILE_N + across - 1) / across;
    static constexpr int row_words =
        (sizeof(RowScales::scales) + ZERO::present * sizeof(RowScales::zeros)) / 4;
    static constexpr int held = count >= 3 && row_words <= 10   ? 4
                                : count >= 2 && row_words <= 20 ? 2
                                                                : 1;
    RowScales rows[held];

    static void prefetch(const Args &args, const Work &work, uint32 stage) {
#pragma unroll
        for (int i = 0; i < count; ++i) {
            if (const uint32 row = across * i + in_crew();
                has_row(work, row) && stage < work.last) {
                decltype(RowScales::scales)::prefetch(args, work, row, stage);
                if constexpr (ZERO::present)
                    decltype(RowScales::zeros)::prefetch(args, work, row, stage);
            }
        }
    }
    void load(const Args &args, const Work &work, uint32 stage, int first = 0) {
#pragma unroll
        for (int i = 0; i < (count ? held : 0); ++i)
            rows[i].load(args, work, across * (first + i) + in_crew(), stage);
    }
    void store(const Args &args, const Work &work, uint32 stage, uint32 slot, float global) {
#pragma unroll 1
        for (int first = 0; first < count; first += held) {
            if (first) load(args, work, stage, first);
#pragma unroll
            for (int i = 0; i < held; ++i)
                if (const uint32 row = across * (first + i) + in_crew();
                    TILE_N % (across * held) == 0 || row < TILE_N)
                    rows[i].store(shared().scales[slot * TILE_N + row], global);
        }
    }
};
