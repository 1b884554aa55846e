// The drain for any epilogue: sums go through shared memory, and are finished after that.
// A thread gets V neighbours of a row. Where the result's rows are not aligned it gets V rows of
// one column instead (LANE is 0), so that the warp's narrow stores still coalesce.

// Eight rows of one warp's sums. The columns are permuted so that no access meets a bank twice.
struct Band {
    float sums[8][64];
    float *at(uint32 row, uint32 column) {
        return &sums[row][column ^ row % 4 * 8 ^ (column / 32 ^ row) % 2 * 4];
    }
};

static_assert(sizeof(Band) <= BAND_BYTES);

// Under a gate, a band has 32 columns of the first half and then the same of the second.
constexpr int BAND_COLUMNS = 64 >> GATED, BANDS = TILE_N / 32;

// A long epilogue is there only once, which keeps it in registers and quick to compile.
constexpr bool IS_BARE = ACTIVATION < 0 && !C::present;

// The upper eight rows come first, and then the lower eight of the same columns.
inline void stage_band(Band &band, const Sums &sums, uint32 wanted) {
    unrolled<BANDS>([&](auto number) {
        if (wanted != number) return;
#pragma unroll
        for (int j = 0; j < 64; j += 8) {
            const int column =
                number / 2 * BAND_COLUMNS + j % BAND_COLUMNS + j / BAND_COLUMNS * TILE_COLUMNS;
            const float *two = &sums[column / 2 + number % 2 * 2];
            *reinterpret_cast<float2 *>(band.at(lane() / 4, j + lane() % 4 * 2)) = {two[0], two[1]};
        }
    });
}

inline void take(Math (&y)[V], Band &band, uint32 row, uint32 column) {
#pragma unroll
    for (int j = 0; j < V; j += LANE ? 4 : 1) {
        if constexpr (LANE) {
            const float4 four = *reinterpret_cast<const float4 *>(band.at(row, column + j));
            memcpy(&y[j], &four, sizeof(four));
        } else {
            y[j] = *band.at(j, column);
        }
    }
}

inline void drain_sums(const Sums &sums, const Args &args, const Work &work, uint32 first,
                       char *room, Peak &peak) {
    Band &band = *reinterpret_cast<Band *>(room);
#pragma unroll 1
    for (uint32 number = 0; number < BANDS; ++number) {
        const uint32 top = first + number % 2 * 8, left = number / 2 * BAND_COLUMNS;
        if (top >= work.rows || left >= work.columns) continue;
        stage_band(band, sums, number);
        __syncwarp();
#pragma unroll IS_BARE ? 2 : 1
        for (uint32 round = 0; round < BAND_COLUMNS / 32; ++round) {
            const uint32 item = 32 * round + lane(), across = BAND_COLUMNS / V;
            const uint32 row = LANE ? item / across : 0, column = LANE ? item % across * V : item;
            Math y[V], up[V];
            take(y, band, row, column);
            if constexpr (GATED) take(up, band, row, column + BAND_COLUMNS);
            if (top + row >= work.rows || left + column >= work.columns) continue;
            Place at = work.corner;
            if constexpr (!LANE) at.end = at.index[0] + work.rows;
            at.index[0] += top + row, at.index[1] += left + column;
            finish_or_clear(y, up, args, work, at, peak);
        }
        __syncwarp();
    }
}
