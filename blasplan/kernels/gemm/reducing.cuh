// The epilogue store, with reductions. A warp takes its accumulator a chunk at a time. For those
// along its rows, a lane keeps their state for a whole run of tiles.

#pragma once

#include "gemm/columns.cuh"
#include "gemm/runs.cuh"
#include "gemm/store.cuh"

namespace blasplan {

// A long epilogue is in the code only once, with its checks for the end of the rows.
template <class Epilogue, class ByColumn, bool IS_LONG> struct InTiles : Epilogue {};

// Registers have no run-time index, so a loop brings each chunk to the front in turn.
template <int BY, bool WRAPS, class T, int COUNT> void rotate(T (&x)[COUNT]) {
    T old[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) old[i] = x[i];
#pragma unroll
    for (int i = 0; i < COUNT - BY * !WRAPS; ++i) x[i] = old[(i + BY) % COUNT];
}

template <class Mainloop, class Epilogue, class Whole, class... R, class ByColumn, bool IS_LONG,
          StoreConfig C>
struct Store<Mainloop, InTiles<Reducing<Epilogue, Whole, R...>, ByColumn, IS_LONG>, C, false> {
    using Stored = Store<Mainloop, Reducing<Epilogue, Whole, R...>, C>;
    using Scheduler = Mainloop::Scheduler;
    using Args = Scheduler::Args;
    using Math = Epilogue::Math;
    using Accumulator = Stored::Accumulator;
    static constexpr int ROW_AXIS = Mainloop::IS_TRANSPOSED, COLUMN_AXIS = 1 - ROW_AXIS;
    using Rows = AllLines<COLUMN_AXIS, Math, AlongRows, 2, R...>;
    using Columns = AllLines<ROW_AXIS, Math, AlongColumns, 8, R...>;
    using At = InGroups<Place<Args, COLUMN_AXIS>>;
    static constexpr bool STORES = !same<Whole, ArrayList<>>, IS_GATED = Scheduler::TILE.is_gated;
    static constexpr int WARP_BYTES = STORES * Stored::WARP_BYTES;
    static constexpr int WIDTH = ROW_AXIS ? Scheduler::ROWS : Scheduler::COLUMNS;
    static constexpr int CHUNKS = (WIDTH + 31) / 32;
    static_assert(!ROW_AXIS || (Rows::IS_EMPTY && !IS_GATED));

    struct State : Epilogue::Amax {
        Rows rows;
    };

    // The chunk's sums are number OWN of the accumulator's.
    template <int OWN, class Chunk>
    static void reduce(const Chunk &chunk, const Accumulator &accumulator, uint32 position,
                       State &state) {
        Math x[1 + IS_GATED][16], y[16];
#pragma unroll
        for (int i = 0; i < 16 << IS_GATED; ++i) {
            const int half = i / 16, row = i / 8 % 2, j = i % 8;
            const int own = (16 * OWN + j / 2 * 4) % (WIDTH / 2) + 2 * row + j % 2;
            x[half][i % 16] = convert<Math>(Stored::sum_at(accumulator, own + half * WIDTH / 2));
        }
        const auto evaluate = [&]<class L>(L &) {
            using Io = ChunkIo<Epilogue, typename L::Output, Args, At, Chunk>;
            const Io io{{chunk.args, chunk.corner, state, y}, chunk};
            Epilogue::apply(io, x[0], x[IS_GATED]);
        };
        const auto rows_of = [&]<class A>(A) { return chunk.template rows_of<A>(); };
        state.rows.each([&]<class L>(L &lines) {
            // Any other row past the end does no harm, as it is never written.
            const auto has = [&](int i, int j) {
                return chunk.has_column(j) & (!L::IS_TOPK | chunk.has_row(i));
            };
            evaluate(lines);
            lines.add(y, position + chunk.left + chunk.column(0), has, rows_of);
        });
        Columns().each([&](auto &lines) { evaluate(lines), reduce_columns(lines, y, chunk); });
    }

    // The next tile's part of the arrays that all rows share. Warps share that of a narrow matrix.
    static void prefetch(const Args &args, At at, uint32 warp) {
        const auto fetch = [&]<class A>(A, int column, int w) {
            At own = at;
            own.index[COLUMN_AXIS] += WIDTH + lane() * (WIDTH / 32) + column;
            const auto *next =
                A::data(args) + offset_of<A>(args, own) + w * A::stride(args, Args::K);
            if (own.index[COLUMN_AXIS] < args.columns)
                asm volatile("prefetch.global.L1 [%0];" ::"l"(next));
        };
        if (warp == 0)
            ByColumn::each([&]<class A>(A) {
                if constexpr (A::mode == STRIPED) fetch(A(), 0, 0);
            });
        ((R::KIND == MATMUL && R::WIDTH > 1 ? fetch(typename R::Other(), warp % 4, warp % R::WIDTH)
                                            : void()),
         ...);
    }

    static void run(Accumulator &accumulator, const Args &args, const auto &work, uint32 warp,
                    char *buffer, State &state) {
        const int rows = ROW_AXIS ? work.columns : work.rows, top = 16 * warp + lane() / 4;
        const int columns = ROW_AXIS ? work.rows : work.columns, left = lane() % 4 * 2;
        if (16 * warp >= rows) return;
        At corner;
        corner.is_unowned = Scheduler::CONFIG.ragged == GROUPS_ALONG_M && work.is_unowned;
        memcpy(corner.index, work.corner.index, sizeof(corner.index));
        uint32 position = 0;
        const auto each_row = [&](auto visit) {
            state.rows.each([&](auto &lines) {
                unrolled<2>([&](int i) {
                    At at = corner;
                    at.index[0] += top + 8 * i, at.index[1] -= position, at.gap = args.span;
                    visit(lines, i, at, top + 8 * i < rows);
                });
            });
        };
        if constexpr (!Rows::IS_EMPTY) {
            if ((position = work.passed) == 0)
                each_row([&](auto &lines, int i, const At &at, bool exists) {
                    lines.start(i, args, at, exists);
                });
            prefetch(args, corner, warp);
        }

        if (!IS_LONG && WIDTH % 32 == 0 && columns == WIDTH) {
            unrolled<CHUNKS * !IS_LONG>([&]<int OWN>(Int<OWN>) {
                using Own = Chunk<Args, COLUMN_AXIS, ByColumn, false>;
                const Own chunk{args, corner, top, left, rows, columns, OWN};
                reduce<OWN>(chunk, accumulator, position, state);
            });
        } else {
#pragma unroll 1
            for (int number = 0; STORES ? number < CHUNKS : 32 * number < columns; ++number) {
                using Own = Chunk<Args, COLUMN_AXIS, ByColumn, true>;
                const Own chunk{args, corner, top, left, rows, columns, number};
                reduce<0>(chunk, accumulator, position, state);
                rotate<16, STORES>(accumulator);
            }
            constexpr int COUNT = Mainloop::ACCUMULATORS;
            if constexpr (STORES) rotate<COUNT - 16 * CHUNKS % COUNT, true>(accumulator);
        }

        if constexpr (!Rows::IS_EMPTY) {
            if (work.ends_run) {
                state.rows.each([](auto &lines) { lines.merge(); });
                each_row([&](auto &lines, int i, const At &at, bool exists) {
                    if (exists) lines.write(lines.states[i], args, at, lane() % 4);
                });
                state.rows = {};
            }
        }
        if constexpr (STORES) Stored::run(accumulator, args, work, warp, buffer, state);
    }
};

} // namespace blasplan
