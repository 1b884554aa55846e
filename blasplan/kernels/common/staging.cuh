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

    // By so many threads, each of which has all its loads in flight at once.
    template <int SHARERS>
    static void copy(T *target, const T *source, uint32 start, uint32 count) {
        constexpr int ROUNDS = (MOST / PIECE + SHARERS - 1) / SHARERS;
        const uint32 own = threadIdx.x % SHARERS, end = start + count;
        const uint32 first = start ? PIECE : 0, last = max(end / PIECE * PIECE, first);
        target -= start, source -= start;
        const uint32 loose = own < PIECE ? own : last + own - PIECE;
        const bool has_loose = loose >= start && loose < (own < PIECE ? min(first, end) : end);
        uint4 pieces[ROUNDS + 1];
        T single;
#pragma unroll
        for (int i = 0; i < ROUNDS; ++i)
            if (const uint32 at = first + (i * SHARERS + own) * PIECE; at < last)
                pieces[i] = *reinterpret_cast<const uint4 *>(source + at);
        if (has_loose) single = source[loose];
#pragma unroll
        for (int i = 0; i < ROUNDS; ++i)
            if (const uint32 at = first + (i * SHARERS + own) * PIECE; at < last)
                *reinterpret_cast<uint4 *>(target + at) = pieces[i];
        if (has_loose) target[loose] = single;
    }

    template <int SHARERS> void load(const T *run, uint32 count) {
        copy<SHARERS>(of(run), run, skew(run), count);
    }
    template <int SHARERS> void store(T *run, uint32 count) {
        copy<SHARERS>(run, of(run), skew(run), count);
    }
};

} // namespace blasplan
