// Loading scales. Whatever their type and layout, each group of each row gets `group_words` in
// shared memory, in the form that decoder.cuh uses.

#pragma once

#include "gemm/mixed_input/layout.cuh"

namespace blasplan {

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
template <class L, class A, int ENTRY_BYTES> struct Entries {
    using W = L::W;
    static constexpr int span = W::RECORD.bytes ? W::CODES.block_columns : L::C.group_k;
    static constexpr int bytes = L::TILE_K / span * ENTRY_BYTES, piece = A::align;
    static constexpr int held = piece < 4 ? piece : 4; // the bytes in each word
    uint32 words[bytes / held];

    static const char *address(const auto &args, const auto &work, uint32 row, uint32 k) {
        const int64 offset =
            offset_of<A, 2>(args, work.corner) + W::block_of(k) * A::stride(args, L::Args::K) +
            W::block_of_row(work.corner.index[1] + L::column_of(row), L::half_of(row)) *
                A::stride(args, 1);
        const char *data =
            L::half_of(row) ? args.data[A::slot + L::HALVES - 1] : args.data[A::slot];
        return data + offset * sizeof(typename A::Type);
    }

    void load(const auto &args, const auto &work, uint32 row, uint32 k_tile) {
#pragma unroll
        for (int byte = 0; byte < bytes; byte += piece) {
            const uint32 k = k_tile * L::TILE_K + byte / ENTRY_BYTES * span;
            uint32 *found = words + byte / held;
#pragma unroll
            for (int i = 0; i < piece / held; ++i) found[i] = 0;
            if (L::column_of(row) < work.columns && k < uint32(args.k))
                load_piece<piece>(found, address(args, work, row, k) + byte % ENTRY_BYTES);
        }
    }

    static void prefetch(const auto &args, const auto &work, uint32 row, uint32 k_tile) {
        const char *first = address(args, work, row, k_tile * L::TILE_K);
        asm volatile("prefetch.global.L2 [%0];" ::"l"(first));
    }

    uint32 bits(int position, int width) const {
        if (width > 8 * held) return words[position / 8] | words[position / 8 + 1] << 8;
        return words[position / (8 * held)] >> position % (8 * held) & ~0u >> (32 - width);
    }

    float number(int group) const {
        const Unsigned<A::bits / 8> code = bits(group * A::bits, A::bits);
        typename A::Type element;
        memcpy(&element, &code, sizeof(element));
        return value_of<A, float>(element);
    }
};

template <class L> struct RowScales {
    using W = L::W;
    using Scale = W::Scale;
    using Zero = W::Zero;
    static constexpr int RECORD_BYTES = W::RECORD.bytes, WORDS = L::C.group_words;
    using Scales = Entries<L, Scale, RECORD_BYTES ? RECORD_BYTES : Scale::bits / 8>;
    using Zeros =
        Entries<L, Either<Zero::present, Zero, Array<float, 0, BROADCAST, 4, false, false>>,
                Zero::bits / 8>;
    Scales scales;
    Zeros zeros;

    void load(const auto &args, const auto &work, uint32 row, uint32 k_tile) {
        scales.load(args, work, row, k_tile);
        if constexpr (Zero::present) zeros.load(args, work, row, k_tile);
    }

    Scaling scaling(int group) const {
        if constexpr (RECORD_BYTES == 0) return {scales.number(group), 0};
        const int first = group / W::RECORD.parts * RECORD_BYTES * 8;
        return W::scaling_of(group % W::RECORD.parts, [&](int position, int width) {
            return scales.bits(first + position, width);
        });
    }

    // Counting from the value nearest to zero is exact, and leaves a remainder that is no larger
    // than any weight. So rounding that remainder costs a weight none of its digits.
    static void with_offset(uint32 *words, float scale, float offset) {
        using Two = Pair<typename L::Input>;
        constexpr float span = (1 << W::CODES.bits) - 1, bias = W::CODES.bias;
        const float zero = Zero::present ? offset : __fdividef(-offset, scale);
        const float code = fmaf(__saturatef((zero + bias) * (1 / span)), span, WHOLE) - WHOLE;
        const float nearest = code - bias, origin = (L::ORIGIN + nearest) / -L::VALUE_UNIT;
        const float rest = Zero::present ? (nearest - zero) * scale : fmaf(nearest, scale, offset);
        words[0] = Two::of(scale * L::VALUE_UNIT, rest), words[1] = Two::of(origin, origin);
    }

    void store(char *target, float global) const {
        uint32 four[4] = {};
#pragma unroll
        for (int group = 0; group < L::GROUPS; ++group) {
            auto [scale, offset] = scaling(group);
            if constexpr (W::Global::present) scale *= global;
            scale = flip<typename W::CodeArray>(scale);
            if constexpr (Zero::present) offset = flip<typename W::CodeArray>(zeros.number(group));
            uint32 *words = four + group * WORDS % 4;
            if constexpr (!L::C.is_paired) {
                words[0] = word_of(scale);
                if constexpr (WORDS > 1) words[1] = word_of(offset);
            } else if constexpr (WORDS == 1) {
                words[0] =
                    Pair<typename L::Input>::of(scale * L::VALUE_UNIT, scale * L::VALUE_UNIT);
            } else {
                with_offset(words, scale, offset);
            }
            if ((group + 1) * WORDS % 4 == 0 || group + 1 == L::GROUPS)
                reinterpret_cast<uint4 *>(target)[group * WORDS / 4] = {four[0], four[1], four[2],
                                                                        four[3]};
        }
    }
};

// One loader's work on a stage. A thread holds as many rows at a time as its registers allow.
template <class L> struct ScaleLoader {
    using Row = RowScales<L>;
    static constexpr int across = 32 * L::C.loader_warps;
    static constexpr int count = Row::Scale::present * (L::TILE_N + across - 1) / across;
    static constexpr int row_words =
        (sizeof(typename Row::Scales) + Row::Zero::present * sizeof(typename Row::Zeros)) / 4;
    static constexpr int held = count >= 3 && row_words <= 10   ? 4
                                : count >= 2 && row_words <= 20 ? 2
                                                                : 1;
    Row rows[held];

    static void prefetch(const auto &args, const auto &work, uint32 k_tile) {
#pragma unroll
        for (int i = 0; i < count; ++i) {
            if (const uint32 row = across * i + L::in_loader();
                L::column_of(row) < work.columns && k_tile < work.last) {
                Row::Scales::prefetch(args, work, row, k_tile);
                if constexpr (Row::Zero::present) Row::Zeros::prefetch(args, work, row, k_tile);
            }
        }
    }
    void load(const auto &args, const auto &work, uint32 k_tile, int first = 0) {
#pragma unroll
        for (int i = 0; i < (count ? held : 0); ++i)
            rows[i].load(args, work, across * (first + i) + L::in_loader(), k_tile);
    }
    void store(const auto &args, const auto &work, uint32 k_tile, uint32 stage, float2 globals) {
#pragma unroll 1
        for (int first = 0; first < count; first += held) {
            if (first) load(args, work, k_tile, first);
#pragma unroll
            for (int i = 0; i < held; ++i)
                if (const uint32 row = across * (first + i) + L::in_loader();
                    L::TILE_N % (across * held) == 0 || row < L::TILE_N)
                    rows[i].store(L::storage().scales[stage * L::TILE_N + row],
                                  L::half_of(row) ? globals.y : globals.x);
        }
    }
};

} // namespace blasplan
