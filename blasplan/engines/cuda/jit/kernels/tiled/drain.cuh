// Sums leave through shared memory, a band of rows at a time. There the parts of K meet, in a fixed
// order, and each thread gets V neighbours of a row for the epilogue.

template <bool PUBLISHES> void sync_parts() {
    if constexpr (CLUSTERED) sync_cluster<PUBLISHES>();
    else sync_consumers();
}

inline void stage_band(const Sums &sums, uint32 first) {
    auto &band = shared().sums[threadIdx.x / 32 / TEAM_WARPS];
    unrolled<TILE_M / BAND>([&](auto number) {
        if (first != number * BAND) return;
#pragma unroll
        for (int j = 0; j < BAND / 2; ++j)
            band[j / 4 * 8 + 2 * in_quad() + j % 2][first_row() + j % 4 / 2 * 8] =
                sums[number * BAND / 2 + j];
    });
}

inline void take(Math (&y)[V], uint32 row, uint32 column) {
#pragma unroll
    for (uint32 part = 0; part < TEAMS * PARTS; ++part) {
#pragma unroll
        for (int j = 0; j < V; j += 4) {
            const float4 x = read_part(&shared().sums[part % TEAMS][row][column + j], part / TEAMS);
            const float four[] = {x.x, x.y, x.z, x.w};
#pragma unroll
            for (int i = 0; i < 4; ++i) y[j + i] = part ? y[j + i] + four[i] : four[i];
        }
    }
}

inline void drain(const Sums &sums, const Args &args, const Work &work, Peak &peak) {
    constexpr int across = TILE_COLUMNS / V, sharers = CONSUMERS * PARTS;
#pragma unroll 1
    for (uint32 first = 0; first < work.rows; first += BAND) {
        stage_band(sums, first);
        sync_parts<true>();
        const uint32 count = min(work.rows - first, BAND) * across;
        const uint32 own = (threadIdx.x / 32 * PARTS + own_part()) * 32 + threadIdx.x % 32;
#pragma unroll 1
        for (int round = 0; round < (BAND * across + sharers - 1) / sharers; ++round) {
            const uint32 item = round * sharers + own;
            const uint32 row = item / across, column = item % across * V;
            if (item >= count || column >= work.columns) continue;
            Math y[V], up[V];
            take(y, row, column);
            if constexpr (GATED) take(up, row, column + TILE_COLUMNS);
            Place at = work.corner;
            at.index[0] += first + row, at.index[1] += column;
            finish_or_clear(y, up, args, work, at, peak);
        }
        sync_parts<false>();
    }
}
