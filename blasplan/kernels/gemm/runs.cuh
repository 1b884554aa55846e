// The scheduler for an epilogue that reduces rows. A block takes a run of tiles along N, so that
// what it knows of its rows can stay in registers. Axis 1 counts runs, of `span` columns each.

#pragma once

#include "gemm/scheduler.cuh"

namespace blasplan {

template <class Base> struct RunScheduler : Base {
    using Args = Base::Args;
    using Index = Base::Index;
    using Base::COLUMNS, Base::CONFIG;
    static_assert(CONFIG.split_k == 1 && !CONFIG.is_stacked);

    struct Work : Base::Work {
        uint32 passed; // columns of the run
        bool ends_run;

        Work of_matrix(uint32, const Args &) const { return *this; }
    };

    static void each_tile(const Args &args, auto visit) {
        Base scheduler(args);
        for (Index run = blockIdx.x; run < Index(args.count); run += gridDim.x) {
            Work work{scheduler.work_at(run)};
            if (CONFIG.ragged == GROUPS_ALONG_M && !work.rows) break;
            auto &left = work.corner.index[1];
            left = left / COLUMNS * Index(args.span);
            const uint32 length = min(Index(args.span), Index(args.axes[1].valid) - left);
#pragma unroll 1
            for (; work.passed < length; work.passed += COLUMNS, left += COLUMNS) {
                work.columns = min(length - work.passed, COLUMNS);
                work.ends_run = length - work.passed <= COLUMNS;
                visit(args, work);
            }
        }
    }
};

} // namespace blasplan
