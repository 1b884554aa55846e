// Which tiles a block takes, and which part of K. Axis 0 is M, axis 1 is N, and then the batch.
// Groups are a batch of one axis.

enum { NO_GROUPS, ROW_GROUPS, TERM_GROUPS }; // what RAGGED may be

// The PARTS blocks of a cluster share one tile.
constexpr bool CLUSTERED = PARTS > 1;
inline uint32 own_part() { return blockIdx.x % PARTS; }

// The columns of the result that a tile has. Under a gate it multiplies two for each.
constexpr int TILE_COLUMNS = TILE_N >> GATED;

// Its rows of one matrix. If it is STACKED, it has as many of the next along axis 2.
constexpr int TILE_ROWS = TILE_M >> STACKED;

struct Work {
    Place corner;
    uint32 rows, columns;    // that lie inside the result
    uint32 start, end;       // the terms
    uint32 first, last;      // the stages of those
    bool is_unowned = false; // by any group

    Work of_matrix(uint32 number, const Args &args) const {
        Work part = *this;
        if ((part.corner.index[2] += number) >= Index(args.axes[2].valid)) part.rows = 0;
        return part;
    }
};

// A whole warp asks for the same tiles, in rising order.
struct Schedule {
    const Args &args;
    Groups groups;

    Schedule(const Args &args)
        : args(args), groups(args, args.strides[OFFSETS::slot][2], args.axes[2].valid,
                             RAGGED == TERM_GROUPS ? args.terms : args.axes[0].valid, TILE_M) {}

    // Tiles go down a STRIP of rows before they go across, so those that run together share what
    // they load. Without strips they go all the way down.
    void place(Index number, uint32 down, Place &corner) const {
        const Index across = args.axes[1].extent;
        const uint32 top = STRIP ? quotient(number, args.axes[1]) / max(STRIP, 1) * STRIP : 0;
        const uint32 height = STRIP ? min(down - top, STRIP) : down;
        number -= top * across;
        corner.index[0] = top + number % height, corner.index[1] = number / height;
    }

    // Past the last group's last tile, it has no rows.
    Work work_at(Index tile) {
        Work work;
        Place &corner = work.corner;
        Span rows{0, 0, int(args.axes[0].valid)}, terms{0, 0, int(args.terms)};
        if constexpr (RAGGED == ROW_GROUPS) {
            uint32 before;
            rows = groups.owner(quotient(tile, args.axes[1]), before);
            const uint32 down = (uint32(rows.end - rows.start) + TILE_M - 1) / TILE_M;
            corner = {};
            if (down) place(tile - before * Index(args.axes[1].extent), down, corner);
            work.is_unowned = rows.group == groups.count;
            if (work.is_unowned) terms.end = 0;
            else corner.index[2] = rows.group;
        } else {
            unravel<0>(args, tile, corner);
            const uint32 down = args.axes[0].extent;
            if (STRIP && down > STRIP)
                place(corner.index[0] + corner.index[1] * down, down, corner);
            if constexpr (RAGGED == TERM_GROUPS) terms = groups.group(corner.index[2]);
        }
        corner.index[0] = rows.start + corner.index[0] * TILE_ROWS, corner.index[1] *= TILE_COLUMNS;
        corner.index[2] <<= STACKED;
        corner.gap = 1, corner.end = args.columns;
        work.rows = min(uint32(rows.end - corner.index[0]), TILE_ROWS);
        work.columns = min(uint32(args.axes[1].valid - corner.index[1]), TILE_COLUMNS);
        work.start = terms.start, work.end = terms.end;
        const uint32 stages = (work.end - work.start + DEPTH - 1) / DEPTH;
        work.first = stages * own_part() / PARTS, work.last = stages * (own_part() + 1) / PARTS;
        return work;
    }
};

inline Index first_tile() { return blockIdx.x / PARTS; }

// A block stays for many tiles, so that it loads the next while it stores the last.
template <class Visit> void each_tile(const Args &args, Visit visit) {
    Schedule schedule(args);
    if constexpr (CLUSTERED) {
        visit(schedule.work_at(first_tile()));
    } else {
        for (Index tile = first_tile(); tile < Index(args.count); tile += gridDim.x) {
            const Work work = schedule.work_at(tile);
            if (RAGGED == ROW_GROUPS && !work.rows) break;
            visit(work);
        }
    }
}
