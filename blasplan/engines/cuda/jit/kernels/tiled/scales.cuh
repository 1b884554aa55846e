// The loader of scales. Whatever their type and layout, it leaves GROUP_WORDS for each group of
// each row, in the form that decoder.cuh uses.

// The entries of one row that a stage needs, as they were loaded: so nothing waits for them
// until the stage after.
template <class Op, int ENTRY_BYTES> struct Entries {
    static constexpr int span = RECORD_BYTES ? BLOCK_COLUMNS : GROUP;
    static constexpr int bytes = DEPTH / span * ENTRY_BYTES, piece = Op::align;
    static constexpr int held = piece < 4 ? piece : 4;  // the bytes in each word
    uint32 words[bytes / held];

    static const char *address(const Args &args, const Work &work, uint32 row, uint32 term) {
        const int64 *strides = args.strides[Op::slot];
        const int64 offset = offset_of<Op, 2>(args, work.corner) + block_of(term) * strides[RANK] +
                             (work.corner.index[1] + row) / BLOCK_ROWS * strides[1];
        return args.data[Op::slot] + offset * sizeof(typename Op::Type);
    }

    void load(const Args &args, const Work &work, uint32 row, uint32 stage) {
#pragma unroll
        for (int byte = 0; byte < bytes; byte += piece) {
            const uint32 term = stage * DEPTH + byte / ENTRY_BYTES * span;
            struct alignas(piece) Piece {
                Unsigned<held> words[piece / held];
            } found = {};
            if (row < work.columns && term < uint32(args.terms))
                found = *reinterpret_cast<const Piece *>(address(args, work, row, term) + byte % ENTRY_BYTES);
#pragma unroll
            for (int i = 0; i < piece / held; ++i) words[byte / held + i] = found.words[i];
        }
    }

    static void prefetch(const Args &args, const Work &work, uint32 row, uint32 stage) {
        if (row < work.columns && stage < work.last)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(address(args, work, row, stage * DEPTH)));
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

inline uint32 pair_of(float low, float high) {
    uint32 pair;
    if constexpr (same<Input, float16>) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

// A code in the low bits of this number's mantissa counts in ones.
constexpr float CARRIER = PAIRED ? (same<Input, float16> ? 1024 : 128) : CODE_BITS < 8 ? 128 : 32768;
// What the decoder has for the value 0, before it takes a group's zero point off.
constexpr float ORIGIN = CODING == INTEGERS ? CARRIER + CODE_BIAS : 0;
constexpr bool ONE_STEP = FUSED && !PAIRED && HAS_MINIMA && MULTIPLY != FMA;

struct RowScales {
    Entries<SCALE, RECORD_BYTES ? RECORD_BYTES : SCALE::bits / 8> scales;
    Entries<Either<ZERO::present, ZERO, Operand<float, 0, SAME, 4, false, false>>, ZERO::bits / 8> zeros;

    void load(const Args &args, const Work &work, uint32 row, uint32 stage) {
        scales.load(args, work, row, stage);
        if constexpr (ZERO::present) zeros.load(args, work, row, stage);
    }

    static void prefetch(const Args &args, const Work &work, uint32 row, uint32 stage) {
        decltype(scales)::prefetch(args, work, row, stage);
        if constexpr (ZERO::present) decltype(zeros)::prefetch(args, work, row, stage);
    }

    Scaling scaling(int group) const {
        if constexpr (RECORD_BYTES == 0) return {scales.number(group), 0};
        const int first = group / RECORD_PARTS * RECORD_BYTES * 8;
        return scaling_of(group % RECORD_PARTS,
                          [&](int position, int width) { return scales.bits(first + position, width); });
    }

    void store(char *target, float global) const {
        struct alignas(16) {
            uint32 words[GROUPS][GROUP_WORDS ? GROUP_WORDS : 1];
        } row;
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
            auto [scale, offset] = scaling(group);
            if constexpr (GLOBAL::present) scale *= global;
            scale = flip<CODES>(scale);
            if constexpr (ZERO::present) offset = flip<CODES>(zeros.number(group));
            uint32 *words = row.words[group];
            if constexpr (PAIRED) {
                // A scale with more digits than the inputs have is the sum of two of them.
                if constexpr (HAS_PAIR_TABLE) scale *= LEVEL_UNIT;
                const float first = widen(convert<Input>(scale));
                words[0] = pair_of(SPLIT_SCALE ? first : scale, SPLIT_SCALE ? scale - first : scale);
                if constexpr (GROUP_WORDS > 1) words[1] = pair_of(ORIGIN + offset, ORIGIN + offset);
            } else {
                words[0] = word_of(scale);
                if constexpr (GROUP_WORDS > 1) words[1] = word_of(ONE_STEP ? offset - ORIGIN * scale : offset);
            }
        }
        *reinterpret_cast<decltype(row) *>(target) = row;
    }
};

constexpr int SCALE_ROWS = (TILE_N + LOADERS - 1) / LOADERS;  // for each loader
constexpr int LOOKAHEAD = 4;  // the stages by which scales are brought to the L2 cache early

struct ScaleLoader {
    RowScales rows[SCALE_ROWS];

    template <class Visit> static void each_row(Visit visit) {
        if constexpr (SCALE::present) {
#pragma unroll
            for (int i = 0; i < SCALE_ROWS; ++i)
                if (const uint32 row = i * LOADERS + loader(); row < TILE_N) visit(i, row);
        }
    }
    static void prefetch(const Args &args, const Work &work, uint32 stage) {
        each_row([&](int, uint32 row) { RowScales::prefetch(args, work, row, stage); });
    }
    void load(const Args &args, const Work &work, uint32 stage) {
        each_row([&](int i, uint32 row) { rows[i].load(args, work, row, stage); });
        prefetch(args, work, stage + LOOKAHEAD);
    }
    void store(uint32 slot, float global) const {
        each_row([&](int i, uint32 row) { rows[i].store(shared().scales[slot * TILE_N + row], global); });
    }
};
