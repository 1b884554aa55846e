// For each row, the power of two that brings its largest finite magnitude to the top of float16's
// range. A block takes 32 rows, and its lanes lie along whichever axis is closer in memory.

#pragma once

#include "common/access.cuh"
#include "common/warp.cuh"

namespace blasplan {

template <bool IS_ALONG_K, class X, class Out, class Args> void exponents(const Args &args) {
    __shared__ uint32 largest[32];
    if (threadIdx.x < 32) largest[threadIdx.x] = 0;
    __syncthreads();
    Place<Args, 0> at;
    at.unravel(args, blockIdx.x);
    const uint32 row = IS_ALONG_K ? threadIdx.x / 32 : lane();
    const uint32 first = IS_ALONG_K ? lane() : threadIdx.x / 32;
    const bool exists = (at.index[0] = 32 * at.index[0] + row) < args.axes[0].valid;
    const auto *line = X::data(args) + offset_of<X>(args, at);
    pdl_wait();

    constexpr int PARTS = X::bits / 32, IN_FLIGHT = 16 / PARTS;
    using Words = Vector<uint32, PARTS, 4 * PARTS>;
    uint32 most = 0;
    for (int64 k = first; exists && k < args.k; k += 32 * IN_FLIGHT) {
        Words found[IN_FLIGHT] = {};
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i)
            if (k + 32 * i < args.k)
                found[i] = *reinterpret_cast<const Words *>(line + (k + 32 * i) * X::stride(args, Args::K));
#pragma unroll
        for (int i = 0; i < IN_FLIGHT * PARTS; ++i) {
            const uint32 exponent = found[i / PARTS].elements[i % PARTS] >> 23 & 255;
            most = max(most, exponent < 255 ? exponent : 0);
        }
    }
    atomicMax(&largest[row], most);
    __syncthreads();
    if (exists && first == 0)
        Out::data(args)[offset_of<Out>(args, at)] = min(14 - (int(largest[row]) - 127), 126);
}

} // namespace blasplan
