// Sums go through shared memory, and are finished after that. A thread gets V neighbours of a row.
// Where the result's rows are not aligned it gets V rows of one column instead (LANE is 0), so that
// the warp's narrow stores still coalesce. If the tile is one FLAT run of the result, those go to
// shared memory once more, and leave in aligned pieces.

using Result = OUT::Type;

struct Staged {
    Math sums[TILE_M][SUMS_PITCH];
    Mirror<Result, FLAT * STEP_M * STEP_N> results;
};

template <class W, int COUNT> struct alignas(sizeof(W[COUNT]) < 16 ? sizeof(W[COUNT]) : 16) Some {
    W values[COUNT];
};

inline void stage_sums(Staged &staged, const Sums &sums) {
#pragma unroll
    for (int i = 0; i < DOWN; ++i)
#pragma unroll
        for (int j = 0; j < ACROSS; ++j)
#pragma unroll
            for (int row = 0; row < BLOCK_ROWS; row += 8) {
                if (!sums.has_rows(BLOCK_ROWS * i + row)) continue;
                const Real *own = &sums.blocks[i][j][row / 4];
                Some<Math, 2> two;
#pragma unroll
                for (int n = 0; n < 2; ++n)
                    two.values[n] = convert<Math>(Complex<Real>(own[n], own[n + 2 * IS_COMPLEX]));
                Math *place = &staged.sums[sums.top + sums.g + BLOCK_ROWS * i + row]
                                          [sums.left + 2 * sums.t + 8 * j];
                *reinterpret_cast<Some<Math, 2> *>(place) = two;
            }
}

inline void drain(Staged &staged, const Args &args, const Place &corner, uint32 rows,
                  uint32 columns) {
    const uint32 gap = LANE ? 1 : (rows + V - 1) / V, across = LANE ? STEP_N / V : columns;
    const uint32 reciprocal = LANE ? (1 << 20) / across + 1 : __fdividef(1 << 20, across) + 2;
    Result *first = reinterpret_cast<Result *>(args.data[OUT::slot]) + offset_of<OUT>(args, corner);
    Peak peak;
#pragma unroll 1
    for (uint32 item = in_team(); item < (LANE ? rows : gap) * across; item += TEAM) {
        const uint32 row = item * reciprocal >> 20, column = (item - row * across) * (LANE ? V : 1);
        if (LANE && column >= columns) continue;
        const auto sums = [&](int j) { return &staged.sums[row + j * gap][column]; };
        Some<Math, V> y;
        if constexpr (LANE) y = *reinterpret_cast<const Some<Math, V> *>(sums(0));
#pragma unroll
        for (int j = 0; j < V * !LANE; ++j)
            y.values[j] = reinterpret_cast<const Some<Math, 1> *>(sums(j))->values[0];
        Place at = corner;
        at.gap = gap, at.end = corner.index[LANE] + (LANE ? columns : rows);
        at.index[0] += row, at.index[1] += column;
        finish<!FLAT>(y.values, args, at, peak);
#pragma unroll
        for (int j = 0; j < V * FLAT; ++j) // rows past the end have room, and never leave
            staged.results.of(first)[item + j * gap * columns] =
                convert<Result>(flip<OUT>(y.values[j]));
    }
    peak.close();
    if constexpr (FLAT) {
        sync_team();
        staged.results.store<TEAM>(first, rows * columns);
    }
}
