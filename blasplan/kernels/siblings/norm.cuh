// The factor of an RMS norm, 1 / sqrt(mean(x * x) + epsilon), for each of up to 32 rows. It is the
// same along K, so it may multiply a product's sums instead of its operand. Each block finds all
// factors for itself, in the same order. A row is whole pieces of 16 bytes.

#pragma once

#include "common/access.cuh"
#include "common/warp.cuh"

namespace blasplan {

template <class Args> constexpr bool is_normalized = requires { requires Args::IS_NORMALIZED; };

// In shared memory. The first WARPS of a block share out the rows, in equally many parts each.
template <class T, int WARPS> struct RowSquares {
    float sums[32];

    static uint32 part_bits(const auto &args) {
        return max(__clz(args.table.rows - 1) - __clz(WARPS) - 1, 0);
    }

    void add_up(const auto &args) {
        const uint32 bits = part_bits(args), pieces = uint32(args.k) * sizeof(T) / 16;
#pragma unroll 1
        for (uint32 part = warp(); part < args.table.rows << bits; part += WARPS) {
            const auto row = reinterpret_cast<const uint4 *>(
                args.table.normed + (part >> bits) * args.table.normed_pitch);
            float sum = 0;
#pragma unroll 1
            for (uint32 at = (part & (1 << bits) - 1) * 32 + lane(); at < pieces; at += 64 << bits) {
                const uint32 next = at + (32 << bits); // both loads are in flight at once
                const uint4 two[] = {row[at], next < pieces ? row[next] : uint4{}};
                T elements[sizeof(two) / sizeof(T)];
                memcpy(elements, two, sizeof(two));
#pragma unroll
                for (const T x : elements) sum = fmaf(widen(x), widen(x), sum);
            }
#pragma unroll
            for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
            if (lane() == 0) sums[part] = sum;
        }
    }

    // After a barrier. It gives a function from a row to its factor; both are for a whole warp.
    auto factors(const auto &args) const {
        const uint32 bits = part_bits(args);
        float sum = lane() < args.table.rows << bits ? sums[lane()] : 0;
        for (uint32 step = 1; step >> bits == 0; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
        const float factor = rsqrtf(__fdividef(sum, int(args.k)) + args.table.epsilon);
        return [=](uint32 row) { return __shfl_sync(~0u, factor, row << bits); };
    }
};

} // namespace blasplan
