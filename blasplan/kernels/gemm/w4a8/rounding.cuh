// Activations as e4m3, with a float32 scale for each row. Each 256 of K are put in the order in
// which decoder.cuh finds the weights, and the last are padded with zeros.

#pragma once

#include "quantize/quantize.cuh"

namespace blasplan {

// SHARERS threads take a row. A chunk is the 32 of K that one wgmma multiplies: 8 for each lane of
// a quad, whose codes are one word. RUN is that of the codes' plane.
template <int SHARERS, int RUN, class X, class Indices, class Out, class Scales, class Args>
void round_rows(const Args &args) {
    using Chunk = float[4][2][4];
    const auto thread = global_thread<Args>();
    Place<Args, 0> at;
    at.unravel(args, min(thread, args.threads() - 1));
    pdl_wait();
    const uint32 own = thread % SHARERS, k = args.columns, chunks = (k + 255) / 256 * 8;
    int64 row = offset_of<X, 1>(args, at);
    bool exists = true;
    if constexpr (Indices::present) { // `args.k` is the number of rows that they may name
        const uint64 index = read<Indices, int64>(args, offset_of<Indices, 1>(args, at));
        exists = index < args.k;
        row = offset_of<X, 2>(args, at) + (exists ? index : 0) * X::stride(args, 1);
    }

    const auto start = [](uint32 chunk, int t) {
        return chunk / 8 * 256 + chunk / 4 % 2 * 32 + 64 * t;
    };
    // Past the end the last are read again, which changes no peak and needs no branch.
    uint32 peak = 0;
    const auto fetch = [&](Chunk &x, uint32 chunk) {
        float most = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int t = i / 2, half = i % 2;
            const uint32 within = RUN > 1 ? 16 * half + chunk % 4 * 4 : chunk % 4 * 8 + 4 * half;
            read<X>(x[t][half], args, row + min(start(chunk, t), k - 32) + within, 1);
#pragma unroll
            for (const float y : x[t][half]) most = fmaxf(most, fabsf(y));
        }
        peak = max(peak, word_of(most));
    };
    Chunk first, later;
    fetch(first, own);
#pragma unroll 1
    for (uint32 chunk = own + SHARERS; chunk < chunks; chunk += SHARERS) fetch(later, chunk);
    const float scale = fmaxf(from_word(max_among<SHARERS>(exists ? peak : 0)) / 448, LEAST_NORMAL);
    const float inverse = 1 / scale;
    if (thread >= args.threads() || own >= chunks) return;
    if (own == 0) Scales::data(args)[offset_of<Scales, 1>(args, at)] = scale;

    const auto store = [&](const Chunk &x, uint32 chunk) {
        auto *target = reinterpret_cast<uint4 *>(Out::data(args) + offset_of<Out, 1>(args, at));
#pragma unroll
        for (int high = 0; high < 2; ++high) {
            uint32 words[4];
#pragma unroll
            for (int t = 0; t < 4; ++t) {
                const auto of_byte = [&](int byte) {
                    const int i = RUN > 1 ? 4 * high + byte : 2 * byte + high;
                    return x[t][i / 4][i % 4] * inverse;
                };
                asm("{ .reg .b16 x, y; cvt.rn.satfinite.e4m3x2.f32 x, %2, %1;"
                    "cvt.rn.satfinite.e4m3x2.f32 y, %4, %3; mov.b32 %0, {x, y}; }"
                    : "=r"(words[t])
                    : "f"(of_byte(0)), "f"(of_byte(2)), "f"(of_byte(1)), "f"(of_byte(3)));
                words[t] = exists && start(chunk, t) < k ? words[t] : 0;
            }
            target[2 * chunk + high] = {words[0], words[1], words[2], words[3]};
        }
    };
    store(first, own);
#pragma unroll 1
    for (uint32 chunk = own + SHARERS; chunk < chunks; chunk += SHARERS)
        fetch(later, chunk), store(later, chunk);
}

} // namespace blasplan
