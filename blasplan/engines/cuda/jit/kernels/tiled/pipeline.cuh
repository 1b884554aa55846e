// The block's threads, its shared memory, and the rings by which loaders hand stages on.

constexpr int TEAM_WARPS = TILE_N / 16, CONSUMERS = 32 * TEAMS * TEAM_WARPS;
constexpr int SLAB = 64; // the terms that are decoded, and then multiplied, at a time
constexpr int GROUPS = DEPTH / GROUP;
constexpr bool HAS_PAIR_TABLE = PAIRED && CODING == LEVELLED;

// Of the CREW warps that load one stage of weights.
inline uint32 in_crew() { return (threadIdx.x - CONSUMERS) % (32 * CREW); }

// Under a gate, a tile's rows of weights are some of the first half, then the same of the second.
inline bool has_row(const Work &work, uint32 row) {
    return (GATED && row >= TILE_COLUMNS ? row - TILE_COLUMNS : row) < work.columns;
}
inline Index weight_row(const Args &args, const Work &work, uint32 row) {
    const Index gap = GATED && row >= TILE_COLUMNS ? Index(args.columns) - TILE_COLUMNS : 0;
    return work.corner.index[1] + row + gap;
}

using Panel = Swizzled<TILE_M>; // of activations

// Rows of codes are permuted likewise if they have 128 bytes, and else they are padded.
inline uint32 place_of_code(uint32 row, uint32 byte) {
    return PITCH == 128 ? (byte & ~15 ^ row % 8 * 16) + byte % 16 : byte;
}

struct Shared {
    Panel a[A_STAGES][A_DEPTH / Panel::terms];
    char codes[STAGES][TILE_N][PITCH];
    char scales[SCALE_PITCH ? STAGES * TILE_N : 16][SCALE_PITCH ? SCALE_PITCH : 1];
    float sums[TEAMS][BAND][TILE_N + 4];
    uint32 table[HAS_PAIR_TABLE ? 256 * 32 : 16];
    Ring<STAGES> weights;
    Ring<A_STAGES> slabs;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "pipeline_for() counts less than there is");

inline Shared &shared() {
    extern __shared__ __align__(1024) char memory[];
    return *reinterpret_cast<Shared *>(memory);
}

// Many rows of activations come a slab at a time, in a ring of their own. A few come with their
// weights.
constexpr bool BY_SLAB = A_DEPTH < DEPTH;
inline auto &activations() {
    if constexpr (BY_SLAB) return shared().slabs;
    else return shared().weights;
}

// A barrier orders a thread's loads before other threads' stores, but not before the copy engine's.
// wgmma needs no fence: it has waited for all that was loaded for it.
inline void finish_reading() {
    if constexpr ((MAPS_A || MAPS_CODES) && MULTIPLY != WGMMA)
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

inline void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(CONSUMERS) : "memory"); }
