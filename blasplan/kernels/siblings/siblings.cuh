// Several products in one launch. Each has its own run of blocks, which the same GEMM or GEMV
// treats as a whole grid.

#pragma once

#include "gemm/gemm.cuh"
#include "gemv/gemv.cuh"

namespace blasplan {

// The kernel's parameter: the `Args` of each product, with all addresses moved to the front.
template <class Args, int COUNT, bool NORMALIZES> struct SiblingTable {
    double scalars[3][2];
    decltype(Args::data) data[COUNT];
    const char *normed; // see norm.cuh
    struct Entry {
        decltype(Args::strides) strides;
        Axis axes[Args::RANK];
        int64 count, columns, k;
        uint32 first_block, blocks;
    } entries[COUNT];
    int64 normed_pitch; // in bytes
    float epsilon;
    uint32 rows;

    uint32 owner() const {
        uint32 found = 0;
#pragma unroll
        for (int i = 1; i < COUNT; ++i) found += blockIdx.x >= entries[i].first_block;
        return found;
    }
};

// Stands for the `Args` of this block's product.
template <class Args, int COUNT, bool NORMALIZES> struct Sibling {
    using Table = SiblingTable<Args, COUNT, NORMALIZES>;
    using Index = Args::Index;
    static constexpr int RANK = Args::RANK, K = Args::K;
    static constexpr bool IS_NORMALIZED = NORMALIZES;
    static_assert(sizeof(Index) == 4);

    const Table &table;
    const uint32 number = table.owner();
    const Table::Entry &entry = table.entries[number];
    const double (&scalars)[3][2] = table.scalars;
    const decltype(Args::data) &data = table.data[number];
    const decltype(Args::strides) &strides = entry.strides;
    const Axis (&axes)[RANK] = entry.axes;
    const int64 &count = entry.count, &columns = entry.columns, &k = table.entries[0].k;

    Sibling(const Table &table) : table(table) {}

    uint32 block() const { return blockIdx.x - (COUNT > 1 ? entry.first_block : 0); }
    Index quotient(Index n, int axis) const {
        return (__umulhi(n, axes[axis].magic) + n) >> axes[axis].shift;
    }
};

template <class Base> struct SiblingScheduler : Base {
    using Args = Base::Args;
    static constexpr int SPLIT_K = Base::CONFIG.split_k;

    static Base::Work first_work(const Args &args) {
        return Base(args).work_at(args.block() / SPLIT_K);
    }
    static void each_tile(const Args &args, auto visit) {
        if constexpr (SPLIT_K > 1) {
            visit(args, first_work(args));
        } else {
            for (uint32 tile = args.block(); tile < uint32(args.count); tile += args.entry.blocks)
                visit(args, Base(args).work_at(tile));
        }
    }
};

// The tensor maps of one product follow those of another.
template <GemmConfig C, class Mainloop, class Epilogue, class Args, int COUNT, bool NORMALIZES>
void gemm_siblings(const SiblingTable<Args, COUNT, NORMALIZES> &table, const auto &...maps) {
    constexpr int EACH = sizeof...(maps) / COUNT;
    const Sibling<Args, COUNT, NORMALIZES> args(table);
    const auto own = [&](uint32 i) -> const TensorMap & { // an array would be in local memory
        const TensorMap *found = nullptr;
        uint32 at = 0;
        ((found = at++ == args.number * EACH + i ? &maps : found), ...);
        return *found;
    };
    gemm<C, Mainloop, Epilogue>(args, own(0), own(1), own(EACH - 1));
}

template <int WARPS, bool IS_GATED, class A, class W, class Epilogue, class Args, int COUNT,
          bool NORMALIZES>
void gemv_siblings(const SiblingTable<Args, COUNT, NORMALIZES> &table) {
    const Sibling<Args, COUNT, NORMALIZES> args(table);
    gemv<WARPS, IS_GATED, A, W, Epilogue>(args, args.block());
}

// A mixed-input mainloop, whose sums get the factors of an RMS norm. Its consumers add up the
// squares while they would only wait for the pipeline to fill.
template <class Base> struct Normalizing : Base {
    static constexpr int CONSUMERS = Base::K_GROUPS * Base::WARPS;
    using Squares = RowSquares<typename Base::L::Input, CONSUMERS>;
    struct Storage : Base::Storage {
        Squares squares;
    };
    bool is_first = true;

    using Base::Base;

    void multiply(float (&accumulator)[Base::ACCUMULATORS], const Base::Args &args,
                  const Base::Work &work, uint32 first, uint32 last) {
        Squares &squares = shared<Storage>().squares;
        if (is_first) squares.add_up(args);
        Base::multiply(accumulator, args, work, first, last);
        if (is_first) sync_consumers<CONSUMERS>();
        is_first = false;
        const auto factor_of = squares.factors(args);
#pragma unroll
        for (int i = 0; i < Base::ACCUMULATORS / 2; ++i) { // the tile is transposed
            const float factor = factor_of(i / 2 * 8 + lane() % 4 * 2 + i % 2);
            accumulator[i / 2 * 4 + i % 2] *= factor, accumulator[i / 2 * 4 + i % 2 + 2] *= factor;
        }
    }
};

} // namespace blasplan
