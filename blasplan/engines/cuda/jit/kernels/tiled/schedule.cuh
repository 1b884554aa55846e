// Which tiles a block takes, and which part of K. Axis 0 is M, axis 1 is N, and then the batch.

// The PARTS blocks of a cluster share one tile.
constexpr bool CLUSTERED = PARTS > 1;
inline uint32 own_part() { return blockIdx.x % PARTS; }

struct Work {
    Place corner;
    uint32 rows, columns; // that lie inside the result
    uint32 first, last;   // the stages of K
};

inline Work work_at(const Args &args, Index tile) {
    Work work;
    unravel<0>(args, tile, work.corner);
    work.corner.index[0] *= TILE_M, work.corner.index[1] *= TILE_N;
    work.corner.gap = 1, work.corner.end = args.columns;
    work.rows = min(uint32(args.axes[0].valid - work.corner.index[0]), TILE_M);
    work.columns = min(uint32(args.axes[1].valid - work.corner.index[1]), TILE_N);
    const uint32 stages = (uint32(args.terms) + DEPTH - 1) / DEPTH;
    work.first = stages * own_part() / PARTS, work.last = stages * (own_part() + 1) / PARTS;
    return work;
}

inline Index first_tile() { return blockIdx.x / PARTS; }

// A block stays for many tiles, so that it loads the next while it stores the last.
template <class Visit> void each_tile(const Args &args, Visit visit) {
    if constexpr (CLUSTERED) {
        visit(work_at(args, first_tile()));
    } else {
        for (Index tile = first_tile(); tile < Index(args.count); tile += gridDim.x)
            visit(work_at(args, tile));
    }
}
