// Where the panels of a tile lie in an operand, and where an element lies in them.
//
// A panel has 64 of M or N by 128 bytes of K. Like its array, it is K-major or MN-major. An
// MN-major one is square boxes, one below the other, whose rows have 128 bytes of M or N.

#pragma once

#include "common/access.cuh"
#include "common/mma.cuh"
#include "gemm/pipeline.cuh"
#include "gemm/scheduler.cuh"

namespace blasplan {

using Panel = Swizzled<64>;

// Each eight lanes name a square of 8 rows by 16 bytes, by its place along M or N and along K.
template <bool IS_MN_MAJOR> void fragment(uint32 (&x)[4], Panel &panel, int mn, int k) {
    const uint32 row = 8 * (IS_MN_MAJOR ? k : mn) + lane() % 8;
    ldmatrix<IS_MN_MAJOR>(x, in_shared(panel.piece(row, IS_MN_MAJOR ? mn : k)));
}

// REALIGNED is cp.async from the boundary before each row, which the consumers then shift into
// place. SCALAR loads take one element each, and serve any strides.
enum Method { TMA, CP_ASYNC, REALIGNED, SCALAR };

struct Loading {
    Method method;
    bool is_mn_major;
};

// A row that starts past a boundary reaches into a ninth piece of 16 bytes.
using Overhang = uint4[64];

// Four warps share a panel. Each thread has the same piece of every sixteenth row.
inline uint32 top_row() { return threadIdx.x % 128 / 8; }
inline uint32 own_piece() { return threadIdx.x % 8; }

// K may be taken in any order that both operands share. If lane 4g + t of a warp reads these 16
// bytes of it, in two steps, then the lanes find them in different banks in either kind of panel.
constexpr uint32 piece_of_k(uint32 t, uint32 step) { return t + t % 2 * 4 ^ step * 4; }

// What a panel holds of the array: from where, and how many rows of how many elements.
template <class T> struct Source {
    const T *first;
    int64 pitch, step;
    int rows, length;

    // The elements by which each of this thread's rows starts past a boundary, in every k-tile.
    uint32 skew() const { return uint64(first + top_row() * pitch) / 2 % 8; }
};

// AXIS is 0 for `a`, whose panels follow each other along M, and 1 for `b` and N. Indices, if
// present, gather along that axis.
template <class S, int AXIS_, class A_, class Indices_, Loading L> struct Panels {
    using Scheduler = S;
    using Args = Scheduler::Args;
    using Work = Scheduler::Work;
    using A = A_;
    using Indices = Indices_;
    using Element = Either<A::bits == 16, uint16, typename A::Type>;
    using Part = PartOf<Element>;
    static constexpr int AXIS = AXIS_, TILE_K = Scheduler::TILE.k;
    static_assert(TILE_K * A::bits == 8 * 128);
    static constexpr int PIECE = 16 / sizeof(Element), BOXES = L.is_mn_major ? 64 / TILE_K : 1;
    static constexpr Method METHOD = L.method;
    // TMA stops only at the end of an array, so the end of a group is left to cp.async.
    static constexpr bool BY_TMA_ALONE = METHOD == TMA && S::CONFIG.ragged != GROUPS_ALONG_K;
    static constexpr bool IS_MN_MAJOR = L.is_mn_major;
    static constexpr int COUNT = (AXIS ? Scheduler::TILE.n : Scheduler::TILE.m) / 64;
    static constexpr int OVERHANGS = METHOD == REALIGNED ? COUNT : 0;
    static constexpr bool IS_STACKED = Scheduler::CONFIG.is_stacked && AXIS == 0;
    // The panels of each half of a gate, or of each matrix of a stack. TMA alone can load a half
    // that is not whole panels, as one taller panel.
    static constexpr int SIDE = AXIS ? Scheduler::COLUMNS : Scheduler::ROWS;
    static constexpr int HEIGHT = SIDE % 64 ? SIDE : 64, EACH = SIDE / HEIGHT;
    static_assert(HEIGHT == 64 || (BY_TMA_ALONE && !IS_MN_MAJOR));
    static constexpr bool HAS_UP = AXIS && COUNT > EACH;

    const Args &args;
    const Work &work;
    const int64 matrix;

    Panels(const Args &args, const Work &work)
        : args(args), work(work), matrix(offset_of<A, 2>(args, work.corner)) {}

    int64 stride(int axis) const { return A::stride(args, axis); }
    static constexpr bool is_up(int panel) { return AXIS && panel >= EACH; } // of a gate's halves

    // Along M or N: where a panel starts, and how much of the tile is left from there.
    int64 origin(int panel) const { return work.corner.index[AXIS] + panel % EACH * 64; }
    int extent(int panel) const {
        if constexpr (IS_STACKED) return work.of_matrix(panel, args).rows;
        else return (AXIS ? work.columns : work.rows) - panel % EACH * 64;
    }

    // Of a panel. TMA is slow to fill in rows past the end, so a low `a` has a box to suit.
    int tma_bytes() const {
        if constexpr (AXIS || IS_MN_MAJOR || A::bits > 16) return 128 * HEIGHT;
        else return 128 << 32 - __clz(min(uint32(args.axes[0].valid), 64) - 1);
    }

    // The operand's row that stands at this place, or -1. The last axis has their number. Without
    // a branch, a thread has all its indices in flight at once.
    int gathered(int panel, int row) const {
        const int64 at = origin(0) + min(64 * panel + row, extent(0) - 1);
        const uint64 found = read<Indices, int64>(args, at * Indices::stride(args, AXIS));
        return found < args.axes[Args::RANK - 1].valid ? int(found) : -1;
    }

    Source<Element> source(int panel, uint32 k) const {
        const int rest = min(work.end - k, TILE_K);
        const auto *first = reinterpret_cast<const Element *>(args.data[A::slot + is_up(panel)]) +
                            matrix + (Indices::present ? 0 : origin(panel)) * stride(AXIS) +
                            k * stride(Args::K);
        if constexpr (IS_STACKED) first += panel * stride(2);
        if constexpr (IS_MN_MAJOR)
            return {first, stride(Args::K), stride(AXIS), rest, extent(panel)};
        else return {first, stride(AXIS), stride(Args::K), extent(panel), rest};
    }

    // Which row of its source a panel's row `top + more` has, and from which element on. `more` is
    // a multiple of STEP, and `top` less than that.
    template <int STEP> static int2 in_source(uint32 top, uint32 more) {
        if constexpr (BOXES == 1) return {int(top + more), 0};
        else if constexpr (STEP <= TILE_K)
            return {int(top + more % TILE_K), int(more / TILE_K * TILE_K)};
        else return {int(top % TILE_K), int(top / TILE_K * TILE_K + more)};
    }

    // In bytes, from the first panel. Each bit of `mn` and of `k` flips its own bits of this.
    static constexpr uint32 offset(uint32 mn, uint32 k) {
        const uint32 row = IS_MN_MAJOR ? mn / TILE_K * TILE_K + k : mn;
        return 128 * row + ((IS_MN_MAJOR ? mn % TILE_K : k) * sizeof(Element) ^ row % 8 * 16);
    }

    // One piece of K. It is at the offset `own`, with these bits of `mn` and `k` flipped; where
    // `own` has none of the former. Unless it IS_WHOLE, each element takes a load.
    template <bool IS_WHOLE = !IS_MN_MAJOR>
    static void load(Part (&x)[16 / sizeof(Part)], Panel *panels, uint32 own, uint32 mn, uint32 k) {
        constexpr int LOADS = IS_WHOLE ? 1 : PIECE, MIXED = IS_MN_MAJOR ? 128 * TILE_K - 1 : 127;
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            const uint32 more = offset(mn, k + i);
            const char *at = panels->rows[0] + (own ^ more & MIXED) + (more & ~MIXED);
            const auto found =
                *reinterpret_cast<const Vector<Part, 16 / sizeof(Part) / LOADS, 16 / LOADS> *>(at);
            memcpy(x + i * sizeof(found) / sizeof(Part), &found, sizeof(found));
        }
#pragma unroll
        for (int i = 0; i < 16 / sizeof(Part); ++i)
            if (A::neg != (A::conj && is_complex<Element> && i % 2)) x[i] = negated(x[i]);
    }
};

} // namespace blasplan
