// A thread's place in its warp, and its own asynchronous copies to shared memory.

#pragma once

#include "common/types.cuh"

namespace blasplan {

inline uint32 in_shared(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// The block's dynamic shared memory, aligned as TMA's 128-byte swizzle needs.
template <class T> T &shared() {
    extern __shared__ __align__(1024) char memory[];
    return *reinterpret_cast<T *>(memory);
}

// The shuffle tells the compiler that a whole warp agrees.
inline uint32 warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

inline uint32 lane() { return threadIdx.x % 32; }

// A value that stays in its register, where the compiler would work it out again in each turn.
inline uint32 kept(uint32 x) { return __shfl_sync(~0u, x, lane()); }

// Copy SIZE bytes, of which only the first `inside` exist. Under 4 bytes the copy is synchronous.
template <int SIZE> void cp_async(char *target, const char *source, uint32 inside) {
    if constexpr (SIZE == 16) {
        asm volatile(
            "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(in_shared(target)),
            "l"(source), "r"(inside));
    } else if constexpr (SIZE >= 4) {
        asm volatile(
            "cp.async.ca.shared.global.L2::256B [%0], [%1], %3, %2;" ::"r"(in_shared(target)),
            "l"(source), "r"(inside), "n"(SIZE));
    } else {
        *reinterpret_cast<Unsigned<SIZE> *>(target) =
            inside ? *reinterpret_cast<const Unsigned<SIZE> *>(source) : 0;
    }
}

} // namespace blasplan
