// Moving a run of elements between an array and shared memory, in aligned pieces. The run lies as
// far past a 16-byte boundary in both, so only its ends go an element at a time.

template <class T, int MOST> struct alignas(16) Mirror {
    static constexpr int PIECE = 16 / sizeof(T);
    T elements[(MOST / PIECE + 2) * PIECE];

    static uint32 skew(const T *run) { return uint64(run) / sizeof(T) % PIECE; }
    T *of(const T *run) { return elements + skew(run); }

    // By a team of so many threads, each of which has all its loads on their way at once.
    template <int TEAM> static void copy(T *target, const T *source, uint32 start, uint32 count) {
        constexpr int ROUNDS = (MOST / PIECE + TEAM - 1) / TEAM;
        const uint32 own = threadIdx.x % TEAM, end = start + count;
        const uint32 first = start ? PIECE : 0, last = max(end / PIECE * PIECE, first);
        target -= start, source -= start;
        const uint32 loose = own < PIECE ? own : last + own - PIECE;
        const bool has_loose = loose >= start && loose < (own < PIECE ? min(first, end) : end);
        uint4 pieces[ROUNDS + 1];
        T single;
#pragma unroll
        for (int i = 0; i < ROUNDS; ++i)
            if (const uint32 at = first + (i * TEAM + own) * PIECE; at < last)
                pieces[i] = *reinterpret_cast<const uint4 *>(source + at);
        if (has_loose) single = source[loose];
#pragma unroll
        for (int i = 0; i < ROUNDS; ++i)
            if (const uint32 at = first + (i * TEAM + own) * PIECE; at < last)
                *reinterpret_cast<uint4 *>(target + at) = pieces[i];
        if (has_loose) target[loose] = single;
    }

    template <int TEAM> void load(const T *run, uint32 count) {
        copy<TEAM>(of(run), run, skew(run), count);
    }
    template <int TEAM> void store(T *run, uint32 count) {
        copy<TEAM>(run, of(run), skew(run), count);
    }
};
