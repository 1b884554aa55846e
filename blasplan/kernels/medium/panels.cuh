// A k-tile of an operand, in shared memory. A panel's rows are the array's, so it is K-major or
// MN-major. Past the end of K it holds zeros.

#pragma once

#include "common/access.cuh"
#include "common/warp.cuh"

namespace blasplan {

enum Multiply { HALVES, DOUBLES, SINGLES }; // tensor cores for 16 or 64 bits, or plain float32

struct PanelLayout {
    bool is_mn_major;
    int piece;      // the elements that are copied at a time
    bool is_skewed; // rows are copied from the boundary before them, and lie as far past one here
    int pitch;
};

struct MediumConfig {
    Multiply multiply;
    int m, n, k;           // of a tile
    int held_m, held_n;    // of its accumulators, which come in whole blocks for each warp
    int warps_m, warps_n;  // that share a tile
    int stages, tiles;     // of the pipeline; and of a block, if each has one warp
    PanelLayout a, b;
    int sums_pitch;        // in shared memory, on their way out
    int width;             // the results that a thread finishes at a time
    bool has_aligned_rows; // in the result
    bool is_flat;          // a tile is one run of the result, and is stored as that
    bool promotes;         // K is so long that partial sums must be added to a total
    int shared_bytes;      // that the launch asks for
};

template <MediumConfig C> struct TileThreads {
    static constexpr int COUNT = 32 * C.warps_m * C.warps_n;

    static uint32 own() { return threadIdx.x % COUNT; }
    static void sync() {
        if constexpr (COUNT == 32) __syncwarp();
        else __syncthreads();
    }
};

// Without the float64 unit, which is what the multiply waits for.
template <class R> R negated_if(bool does, R x) {
    return from_word(word_of(x) ^ Word<R>(does) << 8 * sizeof(R) - 1);
}

// AXIS is 0 for `a` and M, and 1 for `b` and N.
template <MediumConfig C, int AXIS, class A, class Args> struct MediumPanel {
    using Input = A::Type;
    using Threads = TileThreads<C>;
    static constexpr PanelLayout L = AXIS ? C.b : C.a;
    static constexpr bool IS_MN_MAJOR = L.is_mn_major;
    static constexpr int PIECE = L.piece, MOST_MN = AXIS ? C.n : C.m;
    static constexpr int PIECES = (IS_MN_MAJOR ? MOST_MN : C.k) / PIECE + L.is_skewed; // in a row
    static constexpr int ALL_PIECES = (IS_MN_MAJOR ? C.k : MOST_MN) * PIECES;
    static constexpr int ROUNDS = (ALL_PIECES + Threads::COUNT - 1) / Threads::COUNT;
    static constexpr int UNROLLED = PIECE > 1 ? ROUNDS : 4;
    struct alignas(sizeof(Input)) Element {
        Input value;
    };
    using Rows = Element[IS_MN_MAJOR ? C.k : AXIS ? C.held_n : C.held_m][L.pitch];

    const Args &args;
    const Input *first;
    int extent; // along M or N

    MediumPanel(const Args &args, const auto &corner)
        : args(args), first(A::data(args) + offset_of<A>(args, corner)),
          extent(min(uint32(args.axes[AXIS].valid - corner.index[AXIS]), MOST_MN)) {}

    int stride(int axis) const { return A::stride(args, axis); } // see LONGEST_STRIDE
    int pitch() const { return stride(IS_MN_MAJOR ? Args::K : AXIS); }

    // It is the same in every k-tile.
    int skew(uint32 row) const {
        return L.is_skewed ? (uint32(uint64(first) / sizeof(Input)) + row * pitch()) % PIECE : 0;
    }

    // What lies before a row in its first piece is never used, and never in another allocation.
    void load(Rows &rows, uint32 k) const {
        const int depth = min(uint32(args.k) - k, C.k);
        const Input *corner = first + int64(k) * stride(Args::K);
        const int step = PIECE > 1 ? 1 : stride(IS_MN_MAJOR ? AXIS : Args::K);
#pragma unroll UNROLLED
        for (int round = 0; round < ROUNDS; ++round) {
            const uint32 i = round * Threads::COUNT + Threads::own();
            if (round == ROUNDS - 1 && i >= ALL_PIECES) break;
            const int row = i / PIECES, column = i % PIECES * PIECE, from = column - skew(row);
            const int count = min(max((IS_MN_MAJOR ? extent : depth) - from, 0), PIECE);
            cp_async<PIECE * sizeof(Input)>(
                reinterpret_cast<char *>(&rows[row][column]),
                reinterpret_cast<const char *>(corner + (row * pitch() + from * step)),
                row < (IS_MN_MAJOR ? depth : extent) ? count * sizeof(Input) : 0);
        }
    }

    // A thread's own place, and constants further on. So few addresses are worked out.
    const Element &at(const Rows &rows, int mn, int k, int more_mn, int more_k) const {
        if constexpr (IS_MN_MAJOR) return rows[k + more_k][skew(k + more_k % PIECE) + mn + more_mn];
        else return rows[mn + more_mn][skew(mn + more_mn % PIECE) + k + more_k];
    }

    // The real part of an element, or its imaginary one.
    template <class Real>
    Real part(const Rows &rows, int mn, int k, int more_mn, int more_k, bool is_second) const {
        const Input &found = at(rows, mn, k, more_mn, more_k).value;
        if constexpr (is_complex<Input>) {
            const auto x = (&found.re)[is_second];
            return convert<Real>(negated_if(A::neg != (A::conj && is_second), x));
        } else {
            return is_second ? 0 : value_of<A, Real>(found);
        }
    }

    // Two neighbours along K of 16 bits each, the first of which is even.
    uint32 pair(const Rows &rows, int mn, int k, int more_mn, int more_k) const {
        const auto one = [&](int next) {
            return reinterpret_cast<const uint16 *>(&at(rows, mn, k, more_mn, more_k + next));
        };
        const uint32 both = IS_MN_MAJOR || L.is_skewed ? __byte_perm(*one(0), *one(1), 0x5410)
                                                       : *reinterpret_cast<const uint32 *>(one(0));
        return both ^ A::neg * 0x80008000u;
    }
};

} // namespace blasplan
