// The quicker drain, for a 16-bit result with a light epilogue. That is applied in registers, and
// eight whole rows go through shared memory. Each lies there as far past a 16-byte boundary as it
// will in the result, so all but its ends are stored in aligned pieces.

// Rows of `Staged` are odd multiples of 16 bytes long, so eight of them lie in different banks.
using Staged = uint16[8][TILE_COLUMNS + 8];
static_assert(sizeof(Staged) <= BAND_BYTES);

// What is stored: the result; or for AUX, what the activation is given, and a gate's second half.
enum { RESULT, SAVED, SAVED_UP };
template <int WHAT> using ArrayOf = Either<WHAT == RESULT, OUT, AUX>;

// One row of the tile, counted from the boundary before it.
template <class Op> struct Target {
    uint16 *origin;
    uint32 start, end;

    Target(uint16 *first, uint32 length) {
        start = Op::align == 16 ? 0 : uint64(first) / 2 % 8;
        origin = first - start, end = start + length;
    }
    // The elements that make whole pieces.
    uint32 first() const { return start ? 8 : 0; }
    uint32 last() const { return max(end / 8 * 8, first()); }
};

// Eight rows of the tile.
template <int WHAT> struct Targets {
    using Op = ArrayOf<WHAT>;
    uint16 *corner;
    int64 pitch;
    uint32 rows, columns;

    Targets(const Args &args, const Work &work, uint32 top)
        : pitch(args.strides[Op::slot][0]), rows(work.rows - top), columns(work.columns) {
        corner = reinterpret_cast<uint16 *>(args.data[Op::slot]) +
                 offset_of<Op>(args, work.corner) + top * pitch + (WHAT == SAVED_UP) * args.columns;
    }
    Target<Op> operator[](uint32 row) const {
        return {corner + row * pitch, row < rows ? columns : 0};
    }
};

// With branches, each store would wait for its own load. A matrix for each group is large beside
// its operands, so it is stored as something that the cache need not keep.
inline void store_if(bool does, uint16 *target, uint4 x) {
#define STORE(how)                                                                                 \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global" how                          \
                 ".v4.u32 [%1], {%2, %3, %4, %5}; }" ::"r"(uint32(does)),                          \
                 "l"(target), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w))
    if constexpr (RAGGED == TERM_GROUPS) STORE(".cs");
    else STORE("");
}
inline void store_if(bool does, uint16 *target, uint16 x) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u16 [%1], %2; }" ::"r"(uint32(does)),
        "l"(target), "h"(x));
}

// A lane's sums for every eighth column, as they are stored.
template <int WHAT, int FIRST>
void finish_held(Math (&y)[V], const Sums &sums, const Args &args, const Work &work, uint32 row) {
    Place at = work.corner;
    at.index[0] += row, at.index[1] += FIRST / 4 * 8 + lane() % 4 * 2 + FIRST % 2, at.gap = 8;
    const bool exists = row < work.rows && !work.is_unowned;
    at.end = exists ? args.columns : 0;
    const auto half = [&](Math(&z)[V], auto second) {
        Place own = at;
        own.index[1] += second * args.columns, own.end <<= second;
#pragma unroll
        for (int j = 0; j < V; ++j) z[j] = sums[FIRST + 4 * j + second * TILE_COLUMNS / 2];
        complete(z, args, own);
    };
    half(y, Int<WHAT == SAVED_UP>());
    if constexpr (WHAT == RESULT && ACTIVATION >= 0) activate<false>(y, args, at);
    if constexpr (WHAT == RESULT && GATED) {
        Math up[V];
        half(up, Int<1>());
#pragma unroll
        for (int j = 0; j < V; ++j) y[j] *= up[j];
    }
#pragma unroll
    for (int j = 0; j < V; ++j) y[j] = RAGGED == ROW_GROUPS && work.is_unowned ? 0 : y[j];
}

template <int WHAT, int LOWER>
void stage_rows(Staged &staged, const Sums &sums, const Args &args, const Work &work, uint32 top) {
    const uint32 row = top + lane() / 4;
    const uint32 start = Targets<WHAT>(args, work, top)[lane() / 4].start;
    uint16 *own = &staged[lane() / 4][start + lane() % 4 * 2];
    unrolled<TILE_COLUMNS / 64>([&](auto panel) {
        Math even[V], odd[V];
        finish_held<WHAT, 32 * panel + 2 * LOWER>(even, sums, args, work, row);
        finish_held<WHAT, 32 * panel + 2 * LOWER + 1>(odd, sums, args, work, row);
#pragma unroll
        for (int j = 0; j < V; ++j) {
            const uint32 two = pair_of<typename ArrayOf<WHAT>::Type>(even[j], odd[j]);
            uint16 *place = own + 64 * panel + 8 * j;
            if constexpr (ArrayOf<WHAT>::align == 16) *reinterpret_cast<uint32 *>(place) = two;
            else place[0] = two, place[1] = two >> 16;
        }
    });
}

template <int WHAT> void store_rows(Staged &staged, const Targets<WHAT> &targets) {
    constexpr int pieces = TILE_COLUMNS / 8;
#pragma unroll
    for (int round = 0; round < pieces / 4; ++round) {
        const uint32 row = round * 32 / pieces + lane() / pieces;
        const auto target = targets[row];
        const uint32 at = target.first() + lane() % pieces * 8;
        const uint4 piece = *reinterpret_cast<const uint4 *>(&staged[row][at]);
        store_if(at < target.last(), target.origin + at, piece);
    }
    if (ArrayOf<WHAT>::align == 16 && targets.columns % 8 == 0) return;
#pragma unroll
    for (int round = 0; round < 4; ++round) { // eight lanes for each end of a row
        const uint32 row = 2 * round + lane() / 16;
        const auto target = targets[row];
        const uint32 at = lane() % 8 + (lane() & 8 ? target.last() : 0);
        const bool is_loose = lane() & 8 || at < target.first();
        store_if(is_loose && at >= target.start && at < target.end, target.origin + at,
                 staged[row][at]);
    }
}

inline void drain_results(const Sums &sums, const Args &args, const Work &work, uint32 first,
                          char *room) {
    Staged &staged = *reinterpret_cast<Staged *>(room);
    unrolled<2>([&](auto lower) {
        constexpr int LOWER = lower;
        const uint32 top = first + 8 * LOWER;
        if (top >= work.rows) return;
        unrolled<AUX::present ? 2 + GATED : 1>([&](auto what) {
            stage_rows<what, LOWER>(staged, sums, args, work, top);
            __syncwarp();
            store_rows(staged, Targets<what>(args, work, top));
            __syncwarp();
        });
    });
}
