// Loaders of panels. Terms past the end become zeros. Lines past the end may hold anything, as they
// meet only sums that are never stored.

// By the copy engine, by threads 16 bytes at a time, or through registers an element at a time.
enum { MAPPED, COPIED, SINGLY };

constexpr bool uses(int method) { return A_METHOD == method || B_METHOD == method; }

// The copy engine stops only at an array's end, so a group's last terms are copied by threads.
constexpr bool COPIES = uses(COPIED) || (uses(MAPPED) && RAGGED == TERM_GROUPS);

inline uint32 in_crew() { return threadIdx.x % (32 * CREW); }

inline uint16 load_if(bool exists, const uint16 *source) {
    uint16 x = 0;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.L2::256B.u16 %0, [%1]; }"
                 : "+h"(x)
                 : "l"(source), "r"(uint32(exists)));
    return x;
}

// The lines of an operand lie along AXIS, and K runs ACROSS the rows of its panels or along them.
template <class Op, class Indices, int AXIS, int METHOD, bool ACROSS> struct Loader {
    static constexpr int PANELS = (AXIS ? TILE_N : TILE_M) / 64;
    static constexpr int EACH = AXIS ? TILE_COLUMNS / 64 : PANELS; // in each half of a gate
    static constexpr bool KEEPS_LINES = Indices::present && METHOD == COPIED;

    const Args &args;
    const TensorMap &map;
    const Work &work;
    const uint16 *matrix;
    int64 kept[KEEPS_LINES ? 4 * PANELS : 1]; // the offsets of the lines that this thread copies
    static constexpr int64 NOWHERE = 1;       // as those are aligned

    int64 stride(int axis) const { return args.strides[Op::slot][axis]; }
    int lines(int panel) const { return (AXIS ? work.columns : work.rows) - panel % EACH * 64; }
    int64 first_line(int panel) const {
        return work.corner.index[AXIS] + panel % EACH * 64 + panel / EACH * args.columns;
    }

    // The operand's line that stands at this place, or -1. The last axis has their number. Without
    // a branch, a thread has all its indices on their way at once.
    int gathered(int panel, int row) const {
        const int64 at = first_line(0) + min(64 * panel + row, lines(0) - 1);
        const uint64 line = read<Indices, int64>(args, at * args.strides[Indices::slot][AXIS]);
        return line < args.axes[RANK - 1].valid ? line : -1;
    }

    Loader(const Args &args, const TensorMap &map, const Work &work)
        : args(args), map(map), work(work) {
        matrix = reinterpret_cast<const uint16 *>(args.data[Op::slot]) +
                 offset_of<Op, 2>(args, work.corner);
        if constexpr (KEEPS_LINES) {
#pragma unroll
            for (int i = 0; i < 4 * PANELS; ++i) {
                const int row = i % 4 * 16 + in_crew() / 8, line = gathered(i / 4, row);
                kept[i] = line >= 0 && row < lines(i / 4) ? line * stride(AXIS) : NOWHERE;
            }
        }
    }

    // What a panel holds of the array: from where, and how many rows of how many elements.
    struct Source {
        const uint16 *first;
        int64 pitch, step;
        int rows, length;
    };
    Source source(int panel, uint32 term) const {
        const int terms = min(work.end - term, DEPTH);
        const int64 line = Indices::present ? 0 : first_line(panel);
        const uint16 *first = matrix + line * stride(AXIS) + term * stride(RANK);
        if constexpr (ACROSS) return {first, stride(RANK), stride(AXIS), terms, lines(panel)};
        else return {first, stride(AXIS), stride(RANK), lines(panel), terms};
    }

    void by_engine(Panel *panels, uint32 term, Barrier &full) const {
        if (in_crew() >= 32 || !is_elected()) return;
        const Box<Op, AXIS> box(map, args, work);
        full.expect((lines(0) + 63) / 64 * (PANELS / EACH) * sizeof(Panel));
#pragma unroll
        for (int i = 0; i < PANELS; ++i) {
            const uint32 line = first_line(i);
            if (lines(i) > 0)
                box.copy(&panels[i], ACROSS ? line : term, ACROSS ? term : line, full);
        }
    }

    void in_pieces(Panel *panels, uint32 term) const {
        const int top = in_crew() / 8, piece = in_crew() % 8;
        char *target = panels->piece(top, piece);
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
            if (lines(panel) <= 0) continue;
            const Source from = source(panel, term);
            const int size = 2 * min(max(from.length - 8 * piece, 0), 8);
            const uint16 *first = from.first + 8 * piece + (KEEPS_LINES ? 0 : top * from.pitch);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int64 offset =
                    KEEPS_LINES ? kept[KEEPS_LINES * (4 * panel + i)] : 16 * i * from.pitch;
                const bool exists = KEEPS_LINES ? !(offset & NOWHERE) : top + 16 * i < from.rows;
                copy_piece<16>(target + (4 * panel + i) * sizeof(Panel) / 4,
                               reinterpret_cast<const char *>(first + (offset & ~NOWHERE)),
                               exists ? size : 0);
            }
        }
    }

    // A warp takes a row at a time, so its loads coalesce whatever their alignment.
    void singly(Panel *panels, uint32 term) const {
#pragma unroll 1
        for (int panel = 0; panel < PANELS; ++panel) {
            if (lines(panel) <= 0) continue;
            const Source from = source(panel, term);
            const int top = in_crew() / 32, column = 2 * lane();
            uint16 found[16][2];
#pragma unroll
            for (int i = 0; i < 16; ++i) {
                const int row = 4 * i + top, line = Indices::present ? gathered(panel, row) : row;
                const bool exists = line >= 0 && row < from.rows;
                const uint16 *first = from.first + line * from.pitch + column * from.step;
                found[i][0] = load_if(exists && column < from.length, first);
                found[i][1] = load_if(exists && column + 1 < from.length, first + from.step);
            }
#pragma unroll
            for (int i = 0; i < 16; ++i) {
                auto piece =
                    reinterpret_cast<uint32 *>(panels[panel].piece(4 * i + top, lane() / 4));
                piece[lane() % 4] =
                    (found[i][0] | uint32(found[i][1]) << 16) ^ Op::neg * 0x80008000u;
            }
        }
    }

    // Whatever needs no registers is started first.
    void start(Panel *panels, uint32 term, Barrier &full) const {
        if constexpr (METHOD == MAPPED)
            if (RAGGED != TERM_GROUPS || work.end - term >= DEPTH)
                return by_engine(panels, term, full);
        if constexpr (METHOD != SINGLY && COPIES) in_pieces(panels, term);
    }
    void complete(Panel *panels, uint32 term) const {
        if constexpr (METHOD == SINGLY) singly(panels, term);
    }
};
