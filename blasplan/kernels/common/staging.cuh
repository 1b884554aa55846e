// Moving a run of elements between an array and shared memory, in aligned pieces. The run lies as
// far past a 16-byte boundary in both, so only its ends go an element at a time.

#pragma once

#include "common/types.cuh"

namespace blasplan {

template <class T, int MOST> struct alignas(16) StagedRun {
    static constexpr int PIECE = 16 / sizeof(T);
    T elements[(MOST / PIECE + 2) * PIECE];

    static uint32 skew(const T *run) { return uint64(run) / sizeof(T) % PIECE; }
    T *of(const T *run) { return elements + skew(run); }

    // By so many threads. It issues a thread's loads, and returns the function that stores them. So
    // the loads of several runs can be in flight at once.
    template <int SHARERS> static auto copy(T *to, const T *from, uint32 start, uint32 count) {
        constexpr int ROUNDS = (MOST / PIECE + SHARERS - 1) / SHARERS;
        const uint32 own = threadIdx.x % SHARERS, end = start + count;
        const uint32 first = start > 0, last = max(end / PIECE, first); // of the whole pieces
        to -= start, from -= start;
        const uint32 loose = own < PIECE ? own : (last - 1) * PIECE + own;
        const bool has_loose = loose >= start && loose < end && (own >= PIECE || first);
        uint4 pieces[ROUNDS + 1];
        T single;
#pragma unroll
        for (int i = 0; i < ROUNDS; ++i)
            if (const uint32 at = first + i * SHARERS + own; at < last)
                pieces[i] = reinterpret_cast<const uint4 *>(from)[at];
        if (has_loose) single = from[loose];
        return [=] {
            __syncwarp(); // or the assembler would put stores between the loads
#pragma unroll
            for (int i = 0; i < ROUNDS; ++i)
                if (const uint32 at = first + i * SHARERS + own; at < last)
                    reinterpret_cast<uint4 *>(to)[at] = pieces[i];
            if (has_loose) to[loose] = single;
        };
    }

    template <int SHARERS> auto fetch(const T *run, uint32 count) {
        return copy<SHARERS>(of(run), run, skew(run), count);
    }
    template <int SHARERS> void store(T *run, uint32 count) {
        copy<SHARERS>(run, of(run), skew(run), count)();
    }
};

} // namespace blasplan
