// A warp's sums, in blocks of 8 columns. Lane 4g + t has columns 2t and 2t + 1, of rows g and g
// + 8.
//
// A complex product is a real one of twice the terms. A block has only row g: first its real parts,
// which take (re, -im) of `a`, and then its imaginary ones, which take (im, re).

enum { HALVES, DOUBLES, SINGLES }; // tensor cores for 16 or 64 bits, or plain float32 arithmetic

constexpr bool IS_COMPLEX = is_complex<Math>;
constexpr int BLOCK_ROWS = IS_COMPLEX ? 8 : 16;
constexpr int DOWN = TILE_M / WARPS_M / BLOCK_ROWS, ACROSS = TILE_N / WARPS_N / 8;

using Real = Either<MULTIPLY == DOUBLES, double, float>;

// A warp adds 16 rows of 4 terms, times 8 columns.
inline void mma(double *d, double upper, double lower, double b) {
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6},"
        "{%0, %1, %2, %3};"
        : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
        : "d"(upper), "d"(lower), "d"(b));
#else
    for (int half = 0; half < 2; ++half)
        asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+d"(d[2 * half]), "+d"(d[2 * half + 1])
            : "d"(half ? lower : upper), "d"(b));
#endif
}

// The same for one term, and the lane's own two columns.
inline void mma(float *d, float upper, float lower, float even, float odd) {
#pragma unroll
    for (int i = 0; i < 4; ++i) d[i] = fma(i < 2 ? upper : lower, i % 2 ? odd : even, d[i]);
}

struct Sums {
    static constexpr int TERMS = MULTIPLY == HALVES ? 16 : MULTIPLY == DOUBLES ? 4 : 1; // at a time
    static constexpr int PARTS = 1 + IS_COMPLEX;

    const PanelOfA &a;
    const PanelOfB &b;
    const int g = lane() / 4, t = lane() % 4;
    const int top = in_team() / 32 / WARPS_N * DOWN * BLOCK_ROWS,
              left = in_team() / 32 % WARPS_N * ACROSS * 8;
    Real blocks[DOWN][ACROSS][4] = {};

    // Whether any warp has rows so far below its first.
    static constexpr bool has_rows(int below) { return below < STEP_M; }

    template <class R> void add_halves(R (&sums)[DOWN][ACROSS][4], const Stage &stage, int k) {
        uint32 rows[DOWN][4] = {};
#pragma unroll
        for (int i = 0; i < 4 * DOWN; ++i) {
            const int below = i / 4 * 16 + i % 2 * 8, term = k + i % 4 / 2 * 8;
            if (has_rows(below) && term < DEPTH)
                rows[i / 4][i % 4] = a.pair(stage.a, top + g, 2 * t, below, term);
        }
#pragma unroll
        for (int j = 0; j < ACROSS; ++j) {
            const uint32 low = b.pair(stage.b, left + g, 2 * t, 8 * j, k),
                         high = k + 8 < DEPTH ? b.pair(stage.b, left + g, 2 * t, 8 * j, k + 8) : 0;
#pragma unroll
            for (int i = 0; i < DOWN; ++i) mma(sums[i][j], rows[i], low, high);
        }
    }

    template <class R> void add_wide(R (&sums)[DOWN][ACROSS][4], const Stage &stage, int k) {
        const int term = t % TERMS / PARTS;
        const bool is_second = (k + t % TERMS) % PARTS;
        R upper[DOWN], lower[DOWN] = {};
#pragma unroll
        for (int i = 0; i < DOWN; ++i) {
            const auto row = [&](int below, bool which) {
                return a.part<R>(stage.a, top + g, term, BLOCK_ROWS * i + below, k / PARTS, which);
            };
            upper[i] = negated_if(is_second, row(0, is_second));
            if (IS_COMPLEX) lower[i] = row(0, !is_second);
            else if (has_rows(16 * i + 8)) lower[i] = row(8, false);
        }
#pragma unroll
        for (int j = 0; j < ACROSS; ++j) {
            const auto column = [&](int own, int next) {
                return b.part<R>(stage.b, left + own, term, 8 * j + next, k / PARTS, is_second);
            };
#pragma unroll
            for (int i = 0; i < DOWN; ++i) {
                if constexpr (same<R, double>) mma(sums[i][j], upper[i], lower[i], column(g, 0));
                else mma(sums[i][j], upper[i], lower[i], column(2 * t, 0), column(2 * t, 1));
            }
        }
    }

    // DEPTH goes in eights, so some of its last terms may be past the end.
    void add(const Stage &stage, uint32 terms) {
#pragma unroll
        for (int k = 0; k < PARTS * DEPTH; k += TERMS) {
            if (STAGES == 1 && k > PARTS * (DEPTH - 8) && k % 4 == 0 && k >= PARTS * terms) break;
            if constexpr (MULTIPLY == HALVES) add_halves(blocks, stage, k);
            else add_wide(blocks, stage, k);
        }
    }
};
