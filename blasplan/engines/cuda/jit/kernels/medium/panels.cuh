// DEPTH terms of a tile's lines, in shared memory. A panel's rows are the array's, so K runs along
// them or ACROSS. They are copied a PIECE of elements at a time. SKEWED rows are copied from the
// boundary before them, and lie as far past one in the panel. Terms past the end become zeros.

constexpr int TEAM = 32 * WARPS_M * WARPS_N; // the threads that share a tile

inline uint32 in_team() { return threadIdx.x % TEAM; }

// Only teams of one warp share a block.
inline void sync_team() {
    if constexpr (TEAM == 32) __syncwarp();
    else __syncthreads();
}

// Without the float64 unit, which is what the multiply waits for.
template <class R> R negated_if(bool does, R x) {
    return from_word(word_of(x) ^ Word<R>(does) << 8 * sizeof(R) - 1);
}

template <class Op, int AXIS, int LINES, bool ACROSS, int PIECE, bool SKEWED, int PITCH>
struct Panel {
    using Type = typename Op::Type;
    struct alignas(sizeof(Type)) Element {
        Type value;
    };
    using Rows = Element[ACROSS ? DEPTH : LINES][PITCH];
    static constexpr int MOST_LINES = AXIS ? STEP_N : STEP_M;
    static constexpr int PIECES = (ACROSS ? MOST_LINES : DEPTH) / PIECE + SKEWED; // in a row
    static constexpr int ALL_PIECES = (ACROSS ? DEPTH : MOST_LINES) * PIECES;
    static constexpr int ROUNDS = (ALL_PIECES + TEAM - 1) / TEAM;

    const Args &args;
    const Type *first;
    int lines;

    Panel(const Args &args, const Place &corner) : args(args) {
        first = reinterpret_cast<const Type *>(args.data[Op::slot]) + offset_of<Op>(args, corner);
        lines = min(uint32(args.axes[AXIS].valid - corner.index[AXIS]), MOST_LINES);
    }

    int stride(int axis) const { return args.strides[Op::slot][axis]; } // see LONGEST_STRIDE
    int pitch() const { return stride(ACROSS ? RANK : AXIS); }

    // It is the same in every stage.
    int skew(uint32 row) const {
        return SKEWED ? (uint32(uint64(first) / sizeof(Type)) + row * pitch()) % PIECE : 0;
    }

    // What lies before a row in its first piece is never used, and never in another allocation.
    void load(Rows &rows, uint32 term) const {
        const int terms = min(uint32(args.terms) - term, DEPTH);
        const Type *corner = first + int64(term) * stride(RANK);
        const int step = PIECE > 1 ? 1 : stride(ACROSS ? AXIS : RANK);
#pragma unroll PIECE> 1 ? ROUNDS : 4
        for (int round = 0; round < ROUNDS; ++round) {
            const uint32 i = round * TEAM + in_team();
            if (round == ROUNDS - 1 && i >= ALL_PIECES) break;
            const int row = i / PIECES, column = i % PIECES * PIECE, from = column - skew(row);
            const int count = min(max((ACROSS ? lines : terms) - from, 0), PIECE);
            copy_piece<PIECE * sizeof(Type)>(
                reinterpret_cast<char *>(&rows[row][column]),
                reinterpret_cast<const char *>(corner + (row * pitch() + from * step)),
                row < (ACROSS ? terms : lines) ? count * sizeof(Type) : 0);
        }
    }

    // A thread's own line and term, and constants further on. So few addresses are worked out.
    const Element &at(const Rows &rows, int line, int term, int lines, int terms) const {
        if constexpr (ACROSS) return rows[term + terms][skew(term + terms % PIECE) + line + lines];
        else return rows[line + lines][skew(line + lines % PIECE) + term + terms];
    }

    // The real part of an element, or its imaginary one.
    template <class Real>
    Real part(const Rows &rows, int line, int term, int lines, int terms, bool is_second) const {
        const Type &found = at(rows, line, term, lines, terms).value;
        if constexpr (is_complex<Type>) {
            const auto x = (&found.re)[is_second];
            return convert<Real>(negated_if(Op::neg != (Op::conj && is_second), x));
        } else {
            return is_second ? 0 : value_of<Op, Real>(found);
        }
    }

    // Two terms of 16 bits, the first of which is even.
    uint32 pair(const Rows &rows, int line, int term, int lines, int terms) const {
        const auto one = [&](int next) {
            return reinterpret_cast<const uint16 *>(&at(rows, line, term, lines, terms + next));
        };
        const uint32 both = ACROSS || SKEWED ? __byte_perm(*one(0), *one(1), 0x5410)
                                             : *reinterpret_cast<const uint32 *>(one(0));
        return both ^ Op::neg * 0x80008000u;
    }
};

using PanelOfA = Panel<A, 0, TILE_M, A_ACROSS, A_PIECE, A_SKEWED, A_PITCH>;
using PanelOfB = Panel<B, 1, TILE_N, B_ACROSS, B_PIECE, B_SKEWED, B_PITCH>;

struct Stage {
    PanelOfA::Rows a;
    PanelOfB::Rows b;
};
