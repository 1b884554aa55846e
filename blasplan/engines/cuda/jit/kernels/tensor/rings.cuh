// The rings in shared memory by which loader warps hand stages of K to those that multiply.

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

// A thread's place in a ring.
template <int COUNT> struct Turn {
    uint32 slot = 0, lap = 0;
    void advance(int by = 1) {
        if ((slot += by) >= COUNT) slot -= COUNT, lap ^= 1;
    }
};

template <int COUNT> struct Ring {
    Barrier full[COUNT], empty[COUNT];

    // With the numbers of warps that fill a slot, and that empty it.
    void init(int loaders, int consumers) {
        for (int i = 0; i < COUNT; ++i) full[i].init(32 * loaders), empty[i].init(32 * consumers);
    }
    Barrier &when_empty(Turn<COUNT> at) { return empty[at.slot].wait(at.lap ^ 1), full[at.slot]; }
    Barrier &when_full(Turn<COUNT> at) { return full[at.slot].wait(at.lap), empty[at.slot]; }
};

// 128 bytes of each of some rows. Each row permutes its 16-byte pieces, as the copy engine and
// wgmma do, so that a column of them lies in different banks.
template <int ROWS> struct Swizzled {
    static constexpr int terms = 128 / sizeof(Input);
    char rows[ROWS][128];
    char *piece(int row, int number) { return &rows[row][16 * (number ^ row % 8)]; }
};
