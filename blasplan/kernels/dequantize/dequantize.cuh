// Packed values as plain numbers. Each thread takes 8 neighbours of a row, which is axis LANE.

#pragma once

#include "common/format.cuh"
#include "common/pairs.cuh"

namespace blasplan {

template <int LANE, class Math, class W, class Args, class At = Place<Args, LANE>> struct Decoding {
    using Index = Args::Index;
    using CodeArray = W::CodeArray;
    static constexpr int V = 8, ROW = 1 - LANE, UNIT = W::CODES.unit;

    const Args &args;
    const At at;

    // The bytes that hold one plane of the thread's codes, lowest first.
    template <class P> uint64 bytes_of(const char *row) const {
        constexpr int count = P::run == 1 ? P::bits : V;
        constexpr int limits = count | (UNIT > V ? W::UNIT_BYTES : 0) | CodeArray::align;
        constexpr int piece = limits & -limits;
        const Index first = P::byte(at.index[LANE]);
        const auto place = [&](int i) {
            return row + W::past_gaps(first + i, CodeArray::stride(args, LANE));
        };
        uint64 bytes = 0;
        if (UNIT > V || at.has(V - 1)) {
#pragma unroll
            for (int i = 0; i < count; i += piece)
                bytes |= uint64(*reinterpret_cast<const Unsigned<piece> *>(place(i))) << 8 * i;
        } else {
            for (int i = 0; at.has(i * 8 / P::bits); ++i)
                bytes |= uint64(uint8(*place(i))) << 8 * i;
        }
        return bytes;
    }

    // That plane's bits of the first four codes or of the last four, each in a byte of its own.
    template <class P> uint32 four_of(uint64 bytes, int half) const {
        uint32 four = bytes >> half * (P::run > 1 ? 32 : 4 * P::bits);
        if constexpr (P::run > 1) four >>= P::shift(at.index[LANE]);
        else if constexpr (P::bits == 4) four = __byte_perm(four, four >> 4, 0x5140);
        else if constexpr (P::bits == 1) four = (four & 15) * 0x204081;
        else static_assert(P::bits == 8);
        return (four & 0x01010101u * ((1 << P::bits) - 1)) << P::low;
    }

    static float value_of(uint32 four, int j) {
        if constexpr (W::CODES.coding == INTEGERS) {
            four ^= 0x01010101u * W::CODES.flip;
            const uint32 whole = __byte_perm(four, in_register(word_of(WHOLE)), 0x7650 + j);
            return from_word(whole) - (WHOLE + W::CODES.bias);
        } else if constexpr (W::CODES.coding == E4M3 && __CUDA_ARCH__ >= 890) {
            uint32 pair;
            asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16(four >> j / 2 * 16)));
            return widen(float16{uint16(pair >> j % 2 * 16)});
        } else {
            return W::value_of(four >> 8 * j & 255, W::levels());
        }
    }

    template <class A> int64 entry_of(Index column) const {
        const int64 row = at.index[ROW] / W::CODES.block_rows * A::stride(args, ROW);
        return offset_of<A, 2>(args, at) + row + W::block_of(column) * A::stride(args, LANE);
    }

    void scale(Math (&y)[V]) const {
        using Scale = W::Scale;
        using Zero = W::Zero;
        constexpr int block = W::CODES.block_columns;
        const Index column = at.index[LANE];
        if constexpr (W::RECORD.bytes) {
            const uint8 *record = Scale::data(args) + entry_of<Scale>(column);
            const int part = column % block / (block / W::RECORD.parts);
            const Scaling by = W::scaling_of(part, [&](int position, int width) -> uint32 {
                const uint8 *byte = record + position / 8;
                if (width == 16) return byte[0] | byte[1] << 8;
                return *byte >> position % 8 & (1 << width) - 1;
            });
#pragma unroll
            for (int j = 0; j < V; ++j)
                y[j] = W::HAS_MINIMA ? y[j] * by.scale + by.minimum : y[j] * by.scale;
        } else if constexpr (Scale::present) {
            Math zero = 0, factor;
#pragma unroll
            for (int j = 0; j < V; ++j) {
                if (j == 0 || (block % V && at.has(j))) {
                    factor = read<Scale, Math>(args, entry_of<Scale>(column + j));
                    if (Zero::present) zero = read<Zero, Math>(args, entry_of<Zero>(column + j));
                }
                y[j] = (y[j] - zero) * factor;
                if constexpr (W::Global::present) y[j] *= read<typename W::Global, Math>(args, 0);
            }
        }
    }

    void decode(Math (&y)[V]) const {
        const char *row = args.data[CodeArray::slot] + offset_of<CodeArray, 2>(args, at) +
                          at.index[ROW] * CodeArray::stride(args, ROW);
        uint32 codes[2] = {};
        unrolled<W::PLANES>([&](auto p) {
            using P = W::template PlaneAt<p>;
            const uint64 bytes = bytes_of<P>(row);
            codes[0] |= four_of<P>(bytes, 0), codes[1] |= four_of<P>(bytes, 1);
        });
#pragma unroll
        for (int j = 0; j < V; ++j) y[j] = flip<CodeArray>(value_of(codes[j / 4], j % 4));
        scale(y);
    }
};

// The results saturate at LIMIT, unless that is 0.
template <int LANE, double LIMIT, class Math, class W, class Out, class Args>
void dequantize(const Args &args) {
    pdl_wait();
    const auto thread = global_thread<Args>();
    if (thread >= args.threads()) return;
    const auto at = Place<Args, LANE>::template of_thread<8, false>(args, thread);
    Math y[8];
    Decoding<LANE, Math, W, Args>{args, at}.decode(y);
    if constexpr (LIMIT > 0) {
#pragma unroll
        for (int j = 0; j < 8; ++j) y[j] = clamp<Math>(y[j], -LIMIT, LIMIT);
    }
    store<Out>(y, args, at);
}

} // namespace blasplan
