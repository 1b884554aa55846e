// The copy engine's way from global to shared memory.

struct alignas(64) TensorMap {
    char bytes[128];
};

// Whether this is the one lane of its warp that is to drive the copy engine.
inline bool is_elected() {
    uint32 is = 0;
    if constexpr (__CUDA_ARCH__ >= 900)
        asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(is));
    return is;
}

// A box of a tensor map, whose axes are K, AXIS and the batch. The map has one entry along a
// broadcast axis.
template <class Op, int AXIS> struct Box {
    const TensorMap &map;
    uint32 at[3];

    Box(const TensorMap &map, const Args &args, const Work &work) : map(map) {
        at[0] = work.corner.index[AXIS];
        for (int d = 2; d < 4; ++d)
            at[d - 1] = args.strides[Op::slot][d] ? work.corner.index[d] : 0;
    }
    void copy(void *target, uint32 term, Barrier &full) const { copy(target, term, at[0], full); }
    void copy(void *target, uint32 inner, uint32 outer, Barrier &full) const {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(in_shared(target)),
                     "l"(&map), "r"(inner), "r"(outer), "r"(at[1]), "r"(at[2]),
                     "r"(in_shared(&full))
                     : "memory");
    }
    void prefetch(uint32 inner, uint32 outer) const {
        asm volatile(
            "cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
            "r"(inner), "r"(outer), "r"(at[1]), "r"(at[2]));
    }
};
