// Where the panels of a tile lie in an operand, and the shift that ends the loading of unaligned
// rows.

// Four warps share a panel. Each thread has the same piece of every sixteenth row.
inline uint32 top_row() { return threadIdx.x % 128 / 8; }
inline uint32 own_piece() { return threadIdx.x % 8; }

// What a panel holds of the array: from where, and how many rows of how many elements.
struct Source {
    const uint16 *first;
    int64 pitch, step;
    int rows, length;

    // The elements by which each of this thread's rows starts past a boundary, in every stage.
    uint32 skew() const { return uint64(first + top_row() * pitch) / 2 % 8; }
};

// The lines of an operand lie along AXIS, and K runs ACROSS the rows of its panels or along them.
template <class Op, class Indices, int AXIS, bool ACROSS> struct Panels {
    static constexpr int COUNT = (AXIS ? TILE_N : TILE_M) / 64;
    static constexpr bool IS_STACK = STACKED && AXIS == 0; // of one panel from each matrix
    static constexpr int EACH = AXIS       ? TILE_COLUMNS / 64
                                : IS_STACK ? 1
                                           : COUNT; // in a half or matrix

    const Args &args;
    const Work &work;
    const uint16 *matrix;

    Panels(const Args &args, const Work &work) : args(args), work(work) {
        matrix = reinterpret_cast<const uint16 *>(args.data[Op::slot]) +
                 offset_of<Op, 2>(args, work.corner);
    }

    int64 stride(int axis) const { return args.strides[Op::slot][axis]; }
    int lines(int panel) const {
        if constexpr (IS_STACK) return work.of_matrix(panel, args).rows;
        else return (AXIS ? work.columns : work.rows) - panel % EACH * 64;
    }
    int64 first_line(int panel) const {
        return work.corner.index[AXIS] + panel % EACH * 64 + AXIS * (panel / EACH) * args.columns;
    }

    Source source(int panel, uint32 term) const {
        const int terms = min(work.end - term, DEPTH);
        const int64 line = Indices::present ? 0 : first_line(panel);
        const uint16 *first = matrix + line * stride(AXIS) + term * stride(RANK);
        if constexpr (IS_STACK) first += panel * stride(2);
        if constexpr (ACROSS) return {first, stride(RANK), stride(AXIS), terms, lines(panel)};
        else return {first, stride(AXIS), stride(RANK), lines(panel), terms};
    }
};

using PanelsOfA = Panels<A, A_INDEX, 0, A_ACROSS>;
using PanelsOfB = Panels<B, B_INDEX, 1, B_ACROSS>;

// The 16 bytes that begin `skew` elements into these 32.
inline uint4 shifted(uint4 low, uint4 high, uint32 skew) {
    uint32 x[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 6; ++i) x[i] = skew & 4 ? x[i + 2] : x[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) x[i] = skew & 2 ? x[i + 1] : x[i];
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = __funnelshift_r(x[i], x[i + 1], 16 * skew);
    return {x[0], x[1], x[2], x[3]};
}

// The warps that multiply do this, in place, so that the loaders never wait for memory.
template <class Operand, int METHOD> struct Shifter {
    static constexpr int GROUPS = WARPS / 4, COUNT = METHOD == SHIFTED ? Operand::COUNT : 0;
    static constexpr int ROUNDS = COUNT / GROUPS;
    static_assert(COUNT % GROUPS == 0);
    uint32 skews = 0; // four bits for each round, of which the highest says that there is a panel

    Shifter(const Operand &operand, uint32 warp) {
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round)
            if (const int panel = round * GROUPS + warp / 4; operand.lines(panel) > 0)
                skews |= (8 + operand.source(panel, operand.work.start).skew()) << 4 * round;
    }

    void shift(Panel *panels, Ninths *ninths, uint32 warp) const {
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round) {
            const uint32 panel = round * GROUPS + warp / 4, skew = skews >> 4 * round;
            if (!(skew & 8)) continue;
            const auto at = [&](int piece) {
                return reinterpret_cast<uint4 *>(panels[panel].piece(top_row(), piece));
            };
            const bool is_last = own_piece() == 7;
            uint4 *low = at(own_piece()), found[4];
            const uint4 *high = is_last ? &ninths[panel][top_row()] : at(own_piece() + 1);
#pragma unroll
            for (int i = 0; i < 4; ++i)
                found[i] = shifted(low[128 * i], high[(is_last ? 16 : 128) * i], skew);
            __syncwarp();
#pragma unroll
            for (int i = 0; i < 4; ++i) low[128 * i] = found[i];
        }
    }
};
