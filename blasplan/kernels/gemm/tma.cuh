// Loads by Hopper's Tensor Memory Accelerator (TMA).

#pragma once

#include "gemm/pipeline.cuh"

namespace blasplan {

struct alignas(64) TensorMap {
    char bytes[128];

    void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
};

// A kernel's parameters. Those of operands that TMA does not load are empty.
struct TensorMaps {
    const TensorMap &a, &b, &b_up;
};

// One matrix of the array A, whose tensor map has the two axes of a matrix and two of the batch.
// The map has one entry along a broadcast axis.
template <class A> struct TmaMatrix {
    uint32 batch[2];

    TmaMatrix(const auto &args, const auto &corner) {
        for (int d = 2; d < 4; ++d) batch[d - 2] = A::stride(args, d) ? corner.index[d] : 0;
    }
    void load(const TensorMap &map, void *target, uint32 inner, uint32 outer, Barrier &full) const {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(in_shared(target)),
                     "l"(&map), "r"(inner), "r"(outer), "r"(batch[0]), "r"(batch[1]),
                     "r"(in_shared(&full))
                     : "memory");
    }
    void prefetch(const TensorMap &map, uint32 inner, uint32 outer) const {
        asm volatile(
            "cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
            "r"(inner), "r"(outer), "r"(batch[0]), "r"(batch[1]));
    }
};

} // namespace blasplan
