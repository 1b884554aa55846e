// Loaders of panels. Terms past the end become zeros. Lines past the end may hold anything, as they
// meet only sums that are never stored.

// The copy engine stops only at an array's end, so a group's last terms are copied by threads.
constexpr bool COPIES = uses(COPIED) || uses(SHIFTED) || (uses(MAPPED) && RAGGED == TERM_GROUPS);

inline uint32 in_crew() { return threadIdx.x % (32 * CREW); }

inline uint16 load_if(bool exists, const uint16 *source) {
    uint16 x = 0;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.L2::256B.u16 %0, [%1]; }"
                 : "+h"(x)
                 : "l"(source), "r"(uint32(exists)));
    return x;
}

template <class Op, class Indices, int AXIS, int METHOD, bool ACROSS>
struct Loader : Panels<Op, Indices, AXIS, ACROSS> {
    using Base = Panels<Op, Indices, AXIS, ACROSS>;
    using Base::args, Base::work, Base::stride, Base::lines, Base::first_line, Base::source;
    static constexpr int PANELS = Base::COUNT;
    static constexpr bool KEEPS_LINES = Indices::present && METHOD == COPIED;

    const TensorMap &map;
    int64 kept[KEEPS_LINES ? 4 * PANELS : 1]; // the offsets of the lines that this thread copies
    static constexpr int64 NOWHERE = 1;       // as those are aligned

    // The operand's line that stands at this place, or -1. The last axis has their number. Without
    // a branch, a thread has all its indices on their way at once.
    int gathered(int panel, int row) const {
        const int64 at = first_line(0) + min(64 * panel + row, lines(0) - 1);
        const uint64 line = read<Indices, int64>(args, at * args.strides[Indices::slot][AXIS]);
        return line < args.axes[RANK - 1].valid ? line : -1;
    }

    Loader(const Args &args, const TensorMap &map, const Work &work) : Base(args, work), map(map) {
        if constexpr (KEEPS_LINES) {
#pragma unroll
            for (int i = 0; i < 4 * PANELS; ++i) {
                const int row = i % 4 * 16 + top_row(), line = gathered(i / 4, row);
                kept[i] = line >= 0 && row < lines(i / 4) ? line * stride(AXIS) : NOWHERE;
            }
        }
    }

    void by_engine(Panel *panels, uint32 term, Barrier &full) const {
        if (in_crew() >= 32 || !is_elected()) return;
        Box<Op, AXIS> box(map, args, work);
        int count = 0;
#pragma unroll
        for (int i = 0; i < PANELS; ++i) count += lines(i) > 0;
        full.expect(count * sizeof(Panel));
#pragma unroll
        for (int i = 0; i < PANELS; ++i, box.at[1] += Base::IS_STACK) {
            const uint32 line = first_line(i);
            if (lines(i) > 0)
                box.copy(&panels[i], ACROSS ? line : term, ACROSS ? term : line, full);
        }
    }

    // What lies before a row in its first piece is never used, and never in another allocation.
    void in_pieces(Panel *panels, Ninths *ninths, uint32 term) const {
        const int top = top_row(), piece = own_piece();
        char *target = panels->piece(top, piece);
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
            if (lines(panel) <= 0) continue;
            const Source from = source(panel, term);
            const int skew = METHOD == SHIFTED ? from.skew() : 0;
            const int size = 2 * min(max(from.length + skew - 8 * piece, 0), 8);
            const uint16 *row = from.first - skew + (KEEPS_LINES ? 0 : top * from.pitch),
                         *first = row + 8 * piece;
            if (METHOD == SHIFTED && piece < 4) {
                const int rest = 2 * max(min(from.length, 64) + skew - 64, 0);
                copy_piece<16>(reinterpret_cast<char *>(&ninths[panel][top + 16 * piece]),
                               reinterpret_cast<const char *>(row + 16 * piece * from.pitch + 64),
                               top + 16 * piece < from.rows ? rest : 0);
            }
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
    void start(Panel *panels, Ninths *ninths, uint32 term, Barrier &full) const {
        if constexpr (METHOD == MAPPED)
            if (RAGGED != TERM_GROUPS || work.end - term >= DEPTH)
                return by_engine(panels, term, full);
        if constexpr (METHOD != SINGLY && COPIES) in_pieces(panels, ninths, term);
    }
    void complete(Panel *panels, uint32 term) const {
        if constexpr (METHOD == SINGLY) singly(panels, term);
    }
};
