// `Mask` in __init__.py. A thread takes one byte of the mask.

#pragma once

#include "common/access.cuh"

namespace blasplan {

template <bool PACKS, class Math, class Bits, class X, class Args> void mask(const Args &args) {
    constexpr bool HAS_FLAGS = same<typename X::Type, uint8>;
    pdl_wait();
    const auto thread = global_thread<Args>();
    if (thread >= args.threads()) return;
    const auto at = Place<Args, 0>::template of_thread<8, false>(args, thread);
    uint8 &byte = Bits::data(args)[offset_of<Bits, 1>(args, at) + at.index[0] / 8];
    uint32 bits = PACKS ? 0 : byte;
    Math x[8];
    if constexpr (PACKS) load<X>(x, args, at);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
        if constexpr (PACKS) bits |= (at.has(j) && x[j] >= HAS_FLAGS) << j;
        x[j] = !PACKS ? bits >> j & 1 : x[j] < 0 ? 0 : x[j];
    }
    if constexpr (PACKS) byte = bits;
    if constexpr (!PACKS || !HAS_FLAGS) store<X>(x, args, at);
}

} // namespace blasplan
