// The block's threads, its shared memory, and the rings by which loaders hand stages on.

enum { WGMMA, MMA, FMA }; // a MULTIPLY

using Input = A::Type;
constexpr int TEAM_WARPS = TILE_N / 16, CONSUMERS = 32 * TEAMS * TEAM_WARPS;
constexpr int SLAB = 64; // the terms that are decoded, and then multiplied, at a time
constexpr int GROUPS = DEPTH / GROUP;
constexpr bool HAS_PAIR_TABLE = PAIRED && CODING == LEVELLED;

inline uint32 in_shared(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// The shuffle tells the compiler that a whole warp agrees.
inline uint32 warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

inline uint32 lane() { return threadIdx.x % 32; }

struct Barrier {
    uint64 state;

    void init(int count) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(in_shared(this)), "r"(count)
                     : "memory");
    }
    // A branch in place of `does` would make wgmma synchronous.
    void arrive(bool does = true) {
        asm volatile(
            "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(
                in_shared(this)),
            "r"(uint32(does))
            : "memory");
    }
    // Each of these holds the phase open: for so many bytes from the copy engine, or for all of
    // this thread's asynchronous copies so far.
    void expect(int bytes) {
#if __CUDA_ARCH__ >= 900
        asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(in_shared(this)), "r"(bytes)
                     : "memory");
#endif
    }
    void expect_copies() {
        asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(in_shared(this)) : "memory");
    }
    void wait(uint32 parity) {
#if __CUDA_ARCH__ >= 900
#define WAIT "try_wait"
#else
#define WAIT "test_wait"
#endif
        asm volatile("{ .reg .pred p; again: mbarrier." WAIT ".parity.shared.b64 p, [%0], %1;"
                     "@!p bra again; }" ::"r"(in_shared(this)),
                     "r"(parity)
                     : "memory");
    }
};

// Of the CREW warps that load one stage of weights.
inline uint32 in_crew() { return (threadIdx.x - CONSUMERS) % (32 * CREW); }

// A thread's place in a ring.
template <int COUNT> struct Turn {
    uint32 slot = 0, lap = 0;
    void advance(int by = 1) {
        if ((slot += by) >= COUNT) slot -= COUNT, lap ^= 1;
    }
};

template <int COUNT> struct Ring {
    Barrier full[COUNT], empty[COUNT];

    void init(int loaders) {
        for (int i = 0; i < COUNT; ++i) full[i].init(32 * loaders), empty[i].init(32 * TEAM_WARPS);
    }
    Barrier &when_empty(Turn<COUNT> at) { return empty[at.slot].wait(at.lap ^ 1), full[at.slot]; }
    Barrier &when_full(Turn<COUNT> at) { return full[at.slot].wait(at.lap), empty[at.slot]; }
};

// 128 bytes of each row of activations. Each row permutes its 16-byte pieces, as the copy engine
// and wgmma do, so that a column of them lies in different banks.
struct Panel {
    static constexpr int terms = 128 / sizeof(Input);
    char rows[TILE_M][128];
    char *piece(int row, int number) { return &rows[row][16 * (number ^ row % 8)]; }
};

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
