// The addresses of every matrix of a batch. Out has a row for each of the arrays before it,
// `columns` apart. Their strides are in bytes.

#pragma once

#include "common/access.cuh"

namespace blasplan {

template <class Out, class Args> void pointer_table(const Args &args) {
    pdl_wait();
    const auto matrix = global_thread<Args>();
    if (matrix >= args.threads()) return;
    Place<Args, 0> at;
    at.unravel(args, matrix);
#pragma unroll
    for (int slot = 0; slot < Out::slot; ++slot) {
        char *address = args.data[slot];
#pragma unroll
        for (int d = 0; d < Args::RANK; ++d) address += at.index[d] * args.strides[slot][d];
        Out::data(args)[slot * args.columns + matrix] = uint64(address);
    }
}

} // namespace blasplan
