// An operand as K-major e4m3, with a float32 scale for each 128 of K of a row, or of 128 rows.
//
// A block of threads takes 128 of K of some rows. Eight lanes share a row, and hold it as pairs of
// 16-bit numbers. The source is read along axis 0. If that is not K, it goes through shared memory.

#pragma once

#include "dequantize/dequantize.cuh"
#include "quantize/quantize.cuh"

namespace blasplan {

struct ToFp8Config {
    int rows;        // of a tile: 64, or 128 if they share a scale
    bool transposes; // K is axis 1
    bool is_even;    // 16 divides the extent of axis 0
    bool is_second;  // it follows another such pass, whose result it does not read
};

// Eight neighbours along axis 0.
template <class Args, bool IS_EVEN> struct Eight : Place<Args, 0> {
    bool has(int j) const { return IS_EVEN || Place<Args, 0>::has(j); }
};

template <class X> struct PlainSource {
    using Type = X::Type;

    static void fetch(uint32 *pairs, const auto &args, const auto &at) {
        const Type *first = X::data(args) + offset_of<X>(args, at);
        Vector<uint32, 4, X::align> found;
        if (X::mode == VECTOR && X::align >= 4 && at.has(7)) {
            found = *reinterpret_cast<const decltype(found) *>(first);
        } else {
            const auto code = [&](int j) -> uint32 {
                return at.has(j) ? first[j * X::stride(args, 0)].code : 0;
            };
#pragma unroll
            for (int i = 0; i < 4; ++i) found.elements[i] = code(2 * i) | code(2 * i + 1) << 16;
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = found.elements[i] ^ (X::neg ? 0x80008000 : 0);
    }
};

// Its numbers are those that `dequantize` would write as T.
template <class T, class Math, class W> struct PackedSource {
    using Type = T;

    template <class Args, class At> static void fetch(uint32 *pairs, const Args &args, At at) {
        Math y[8];
        if (at.has(0)) Decoding<0, Math, W, Args, At>{args, at}.decode(y);
#pragma unroll
        for (int j = 0; j < 8; ++j) y[j] = at.has(j) ? y[j] : 0;
        const auto pair = W::CODES.coding == E5M2 ? Pair<T>::of : Pair<T>::saturated;
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = pair(y[2 * i], y[2 * i + 1]);
    }
};

template <ToFp8Config C, class Source, class Out, class Scales, class Args> struct ToFp8 {
    using Index = Args::Index;
    using T = Source::Type;
    static constexpr int K_AXIS = C.transposes, ROW_AXIS = !C.transposes, ROWS = C.rows / 32;

    const Args &args;
    Place<Args, 0> tile;
    uint32 pairs[ROWS][8];

    static uint32 team() { return threadIdx.x / 8; }
    static uint32 own() { return threadIdx.x % 8; }
    Index row(int r) const {
        return tile.index[ROW_AXIS] * C.rows + r / 2 * 64 + 2 * team() + r % 2;
    }

    // A run of WIDTH along axis 0. Past an edge the last is read again, which changes no peak and
    // leaves the loads without a branch between them.
    template <int WIDTH> void fetch(uint32 *target, Index run, Index line) const {
        Eight<Args, C.is_even> at{tile};
        at.gap = 1, at.end = args.axes[0].valid;
        at.index[0] = min(run, (at.end - 1) / WIDTH) * WIDTH;
        at.index[1] = min(line, Index(args.axes[1].valid - 1));
#pragma unroll
        for (int i = 0; i < WIDTH / 8; ++i, at.index[0] |= 8)
            Source::fetch(target + 4 * i, args, at);
    }

    void load() {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) fetch<16>(pairs[r], 8 * tile.index[0] + own(), row(r));
    }

    // A line of the stage is 64 rows at one index of K, swizzled for the lane that will read it.
    void load_transposed() {
        __shared__ Vector<uint32, 4, 16> stage[ROWS / 2][128][8];
#pragma unroll
        for (int i = 0; i < 2 * ROWS; ++i) {
            const uint32 half = i % (ROWS / 2), k = i / (ROWS / 2) * 32 + team();
            Vector<uint32, 4, 16> found;
            fetch<8>(found.elements, C.rows / 8 * tile.index[0] + 8 * half + own(),
                     128 * tile.index[1] + k);
            stage[half][k][own() ^ k / 16] = found;
        }
        __syncthreads();
#pragma unroll
        for (int r = 0; r < ROWS; r += 2) {
            const auto both_rows = [&](int k) {
                return stage[r / 2][16 * own() + k][team() / 4 ^ own()].elements[team() % 4];
            };
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const uint32 even = both_rows(2 * i), odd = both_rows(2 * i + 1);
                pairs[r][i] = __byte_perm(even, odd, 0x5410);
                pairs[r + 1][i] = __byte_perm(even, odd, 0x7632);
            }
        }
    }

    static float low(uint32 pair) { return widen(T{uint16(pair)}); }
    static float high(uint32 pair) {
        return same<T, bfloat16> ? from_word(pair & 0xffff0000) : low(pair >> 16);
    }

    // Of the lane's finite numbers in some rows, as bits. e4m3 has no infinity, so those become NaN.
    uint32 peak_of(int first, int count) {
        uint32 peak = 0;
#pragma unroll
        for (int i = 0; i < 8 * count; ++i) {
            uint32 &pair = pairs[first + i / 8][i % 8];
            peak = Pair<T>::larger_in_size(peak, pair = Pair<T>::fma(pair, 0, pair));
        }
        return max(peak & 0x7fff, peak >> 16 & 0x7fff);
    }

    template <class A> A::Type *address(Index row, Index k) const {
        return A::data(args) + offset_of<A, 2>(args, tile) + row * A::stride(args, ROW_AXIS) +
               k * A::stride(args, K_AXIS);
    }

    // The rows of `out` are padded to whole tiles.
    void store(int r, float inverse) const {
        Vector<uint32, 4, 16> codes;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const uint32 x = pairs[r][2 * i], y = pairs[r][2 * i + 1];
            asm("{ .reg .b16 x, y; cvt.rn.satfinite.e4m3x2.f32 x, %2, %1;"
                "cvt.rn.satfinite.e4m3x2.f32 y, %4, %3; mov.b32 %0, {x, y}; }"
                : "=r"(codes.elements[i])
                : "f"(low(x) * inverse), "f"(high(x) * inverse), "f"(low(y) * inverse),
                  "f"(high(y) * inverse));
        }
        auto *first = reinterpret_cast<decltype(codes) *>(address<Out>(row(r), 0));
        if (row(r) < args.axes[ROW_AXIS].valid) first[8 * tile.index[K_AXIS] + own()] = codes;
    }

    void run() {
        constexpr bool IS_SQUARE = C.rows == 128;
        constexpr int SHARERS = IS_SQUARE ? THREADS : 8, SHARED_ROWS = IS_SQUARE ? ROWS : 1;
        tile.unravel(args, blockIdx.x);
        // The first pass lets the second start only after its own PDL wait, so the two may overlap.
        if constexpr (C.is_second) pdl_launch_dependents();
        else pdl_wait();
        if constexpr (C.transposes) load_transposed();
        else load();
#pragma unroll
        for (int r = 0; r < ROWS; r += SHARED_ROWS) {
            const float peak = low(max_among<SHARERS>(peak_of(r, SHARED_ROWS)));
            const float scale = fmaxf(peak / 448, LEAST_NORMAL), inverse = 1 / scale;
            if (threadIdx.x % SHARERS == 0 && row(r) < args.axes[ROW_AXIS].valid)
                *address<Scales>(IS_SQUARE ? tile.index[ROW_AXIS] : row(r), tile.index[K_AXIS]) =
                    scale;
#pragma unroll
            for (int i = 0; i < SHARED_ROWS; ++i) store(r + i, inverse);
        }
        if (C.is_second && blockIdx.x == gridDim.x - 1) pdl_wait<false>(); // for what comes next
    }
};

template <ToFp8Config C, class Source, class Out, class Scales, class Args>
void to_fp8(const Args &args) {
    ToFp8<C, Source, Out, Scales, Args>{args}.run();
}

} // namespace blasplan
