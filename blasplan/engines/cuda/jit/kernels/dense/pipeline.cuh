// The block's threads and its shared memory.

// Four warps multiply each 64 rows. CREWS of CREW warps take turns to load a stage.
constexpr int WARPS = TILE_M / 16;

// 64 lines by 64 terms. Its rows are the lines, or else the terms: whichever the array has.
using Panel = Swizzled<64>;
static_assert(DEPTH == Panel::terms);

struct Stage {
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
