// The persistent scheduler: which tiles a block takes, and which part of K. Axis 0 is M, axis 1 is
// N, and the batch follows. Groups are a batch of one axis.

#pragma once

#include "common/groups.cuh"

namespace blasplan {

struct TileShape {
    int m, n, k;
    bool is_gated; // then it multiplies the same n / 2 columns of both halves
};

enum Ragged { NO_GROUPS, GROUPS_ALONG_M, GROUPS_ALONG_K };

enum Symmetry { ASYMMETRIC, SYMMETRIC, HERMITIAN }; // see triangular.cuh

struct SchedulerConfig {
    Ragged ragged;
    int split_k;     // the blocks of a cluster, which share one tile
    int raster_m;    // tiles go so far down before they go across, so that those which run together
                     // share what they load; with 0, all the way down
    bool is_stacked; // a tile has half of its rows from each of two neighbours along axis 2
    Symmetry symmetry;
    bool is_stream_k;
    bool is_first_short; // of the tiles down, and not the last: TMA is slow to fill rows past the end
    int row_step; // unless this is 0, the tiles down share the rows evenly, in such steps
};

template <TileShape T, SchedulerConfig C, class Offsets, class A> struct Scheduler {
    using Args = A;
    using Index = Args::Index;
    static constexpr TileShape TILE = T;
    static constexpr SchedulerConfig CONFIG = C;
    static constexpr int ROWS = T.m >> C.is_stacked, COLUMNS = T.n >> T.is_gated; // of one result

    struct Work {
        Place<Args, 1> corner;
        uint32 rows, columns;    // that lie inside the result
        uint32 start, end;       // along K
        uint32 first, last;      // this block's k-tiles, counted from `start`
        bool is_unowned = false; // by any group
        bool is_mirrored = false; // its transpose is part of the result too
        uint32 before = 0;        // under stream-K, the shared k-tiles of the tiles before it

        Work of_matrix(uint32 number, const Args &args) const {
            Work part = *this;
            if ((part.corner.index[2] += number) >= Index(args.axes[2].valid)) part.rows = 0;
            return part;
        }
    };

    const Args &args;
    Groups<Offsets, Args> groups;

    // A whole warp asks for the same tiles, in rising order.
    Scheduler(const Args &args)
        : args(args), groups(args, C.ragged == GROUPS_ALONG_K ? args.k : args.axes[0].valid, T.m) {}

    static uint32 split() { return blockIdx.x % C.split_k; }
    static Index first_tile() { return blockIdx.x / C.split_k; }

    void rasterize(Index number, uint32 down, Place<Args, 1> &corner) const {
        constexpr int band = C.raster_m;
        const uint32 top = band ? args.quotient(number, 1) / max(band, 1) * band : 0;
        const uint32 height = band ? min(down - top, band) : down;
        number -= top * Index(args.axes[1].extent);
        corner.index[0] = top + number % height, corner.index[1] = number / height;
    }

    int height() const {
        if constexpr (C.row_step == 0) return ROWS;
        const int even = args.quotient(args.axes[0].valid + args.axes[0].extent - 1, 0);
        return (even + C.row_step - 1) / max(C.row_step, 1) * C.row_step;
    }

    // Past the last group's last tile, it has no rows.
    Work work_at(Index tile, bool is_rasterized = true) {
        Work work;
        auto &corner = work.corner;
        Span rows{0, 0, int(args.axes[0].valid)}, k{0, 0, int(args.k)};
        if constexpr (C.ragged == GROUPS_ALONG_M) {
            uint32 before;
            rows = groups.owner(args.quotient(tile, 1), before);
            const uint32 down = (uint32(rows.end - rows.start) + T.m - 1) / T.m;
            corner = {};
            if (down) rasterize(tile - before * Index(args.axes[1].extent), down, corner);
            work.is_unowned = rows.group == groups.count;
            if (work.is_unowned) k.end = 0;
            else corner.index[2] = rows.group;
        } else {
            corner.unravel(args, tile);
            const uint32 down = args.axes[0].extent;
            if (C.raster_m && is_rasterized && down > C.raster_m)
                rasterize(corner.index[0] + corner.index[1] * down, down, corner);
            if constexpr (C.ragged == GROUPS_ALONG_K) k = groups.group(corner.index[2]);
        }
        if constexpr (C.is_first_short) {
            // Every tile still starts at a multiple of 16, and so keeps its alignment.
            const uint32 down = args.axes[0].extent;
            const int spare = down > 1 ? (down * height() - rows.end) / 16 * 16 : 0;
            if (corner.index[0]) rows.start = -spare;
            else rows.end = min(rows.end, height() - spare);
        }
        corner.index[0] = rows.start + corner.index[0] * height(), corner.index[1] *= COLUMNS;
        corner.index[2] <<= C.is_stacked;
        work.rows = min(uint32(rows.end - corner.index[0]), height());
        work.columns = min(uint32(args.axes[1].valid - corner.index[1]), COLUMNS);
        work.start = k.start, work.end = k.end;
        const uint32 k_tiles = (work.end - work.start + T.k - 1) / T.k;
        work.first = k_tiles * split() / C.split_k, work.last = k_tiles * (split() + 1) / C.split_k;
        return work;
    }

    static Work first_work(const Args &args) { return Scheduler(args).work_at(first_tile()); }

    // A block stays for many tiles, so that it loads the next while it stores the last. One in a
    // cluster has one tile at most. Each is visited with the arguments of its product.
    static void each_tile(const Args &args, auto visit) {
        Scheduler scheduler(args);
        if constexpr (C.split_k > 1) {
            const Work work = scheduler.work_at(first_tile());
            if (C.ragged != GROUPS_ALONG_M || work.rows) visit(args, work);
        } else {
            for (Index tile = first_tile(); tile < Index(args.count); tile += gridDim.x) {
                const Work work = scheduler.work_at(tile);
                if (C.ragged == GROUPS_ALONG_M && !work.rows) break;
                visit(args, work);
            }
        }
    }
};

} // namespace blasplan
