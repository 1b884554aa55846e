// The block's threads and its shared memory.

// Four warps multiply each 64 rows, and CREW more load.
constexpr int WARPS = TILE_M / 16;

// 64 lines by 64 terms. Its rows are the lines, or else the terms: whichever the array has.
using Panel = Swizzled<64>;
static_assert(DEPTH == Panel::terms);

// By the copy engine; by threads 16 bytes at a time; likewise from the boundary before each row,
// which is then shifted into place; or through registers an element at a time.
enum { MAPPED, COPIED, SHIFTED, SINGLY };

constexpr bool uses(int method) { return A_METHOD == method || B_METHOD == method; }

// A row that starts past a boundary reaches into a ninth piece.
using Ninths = uint4[64];
constexpr int A_SHIFTS = (A_METHOD == SHIFTED) * TILE_M / 64;
constexpr int SHIFTS = A_SHIFTS + (B_METHOD == SHIFTED) * TILE_N / 64;

template <int COUNT> struct Margins {
    Ninths ninths[COUNT];
    Ninths *of(int axis) { return ninths + axis * A_SHIFTS; }
};
template <> struct Margins<0> {
    Ninths *of(int) { return nullptr; }
};

struct Stage : Margins<SHIFTS> {
    Panel a[TILE_M / 64], b[TILE_N / 64];
};

struct Shared {
    Stage stages[STAGES];
    char bands[WARPS][BAND_BYTES]; // through which each warp's results leave, so none waits
    Ring<STAGES> ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "Dense counts less than there is");

inline Shared &shared() {
    extern __shared__ __align__(1024) char memory[];
    return *reinterpret_cast<Shared *>(memory);
}

inline void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(32 * WARPS) : "memory"); }
