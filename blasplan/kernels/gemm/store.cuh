// The epilogue store. Each warp computes its epilogue in registers, a slice of its part of the tile
// at a time, and waits for no other warp.

#pragma once

#include "common/epilogue.cuh"
#include "gemm/writers.cuh"

namespace blasplan {

struct StoreConfig {
    bool is_long; // then its epilogue is in the code only once, which keeps that in registers
    int bits;     // of the outputs that it may stage in shared memory
    int columns;  // that it stages at a time, at most
    bool is_grouped; // then it runs on what is in no group too, which is otherwise cleared
};

// W is the `Writers`. A quantized result has a writer of its own, in quantizing.cuh.
template <class Epilogue, class W> struct Writer : W {};

template <class Mainloop, class Epilogue, StoreConfig C, bool IS_MIRROR = false> struct Store {
    using Scheduler = Mainloop::Scheduler;
    using Args = Scheduler::Args;
    using Sum = Mainloop::Sum;
    using Math = Epilogue::Math;
    using Accumulator = PartOf<Sum>[Mainloop::ACCUMULATORS];
    using State = Epilogue::Amax; // that a thread keeps from tile to tile
    using Mirror = Store<Mainloop, Epilogue, C, true>;
    using W = Writers<Slices<Mainloop, Math, IS_MIRROR>, Math, C.bits, C.columns>;
    using Slice = W::Slice;
    static constexpr bool IS_TRANSPOSED = W::IS_TRANSPOSED, IS_GATED = W::IS_GATED;
    static constexpr int ROWS = W::ROWS, COLUMNS = W::COLUMNS, V = W::V, CHUNKS = W::CHUNKS;
    static constexpr int SLICES = W::SLICES, WARP_BYTES = W::WARP_BYTES;

    static Sum sum_at(const Accumulator &accumulator, int i) {
        if constexpr (is_complex<Sum>)
            return {accumulator[i], accumulator[i + Mainloop::ACCUMULATORS / 2]};
        else return accumulator[i];
    }

    // The values of one output for a chunk: the even elements, and the odd ones.
    template <class A>
    static void evaluate(Math (&y)[2][V], const Accumulator &accumulator, int number, int chunk,
                         const Args &args, const Slice &slice, auto &amax) {
        Math x[2][1 + IS_GATED][V];
        unrolled<SLICES * CHUNKS>([&](auto n) { // registers have no run-time index
            if (number != n / CHUNKS || chunk != n % CHUNKS) return;
#pragma unroll
            for (int i = 0; i < 2 * V << IS_GATED; ++i) {
                const int odd = i % 2, j = i / 2 % V, half = i / 2 / V;
                const int own = W::register_of(n / CHUNKS, n % CHUNKS, j, odd, half);
                x[odd][half][j] = convert<Math>(sum_at(accumulator, own));
            }
        });
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
            const int row = W::row_of(0, odd), column = W::column_of(chunk, 0, odd);
            const bool exists = IS_TRANSPOSED ? column < slice.columns : row < slice.rows;
            auto at = slice.corner;
            at.end = IS_TRANSPOSED ? at.index[0] + slice.rows : args.columns;
            at.end = exists && (C.is_grouped || !slice.is_unowned) ? at.end : 0;
            at.index[0] += row, at.index[1] += column, at.gap = 8;
            if constexpr (C.is_grouped) {
                const InGroups<decltype(at)> own{at, slice.is_unowned};
                compute<Epilogue, A>(y[odd], x[odd][0], x[odd][IS_GATED], args, own, amax);
            } else {
                compute<Epilogue, A>(y[odd], x[odd][0], x[odd][IS_GATED], args, at, amax);
#pragma unroll
                for (int j = 0; j < V; ++j) y[odd][j] = slice.is_unowned ? Math(0) : y[odd][j];
            }
        }
    }

    static void run(const Accumulator &accumulator, const Args &args, const auto &tile,
                    uint32 warp, char *buffer, auto &amax) {
        const auto work = Scheduler::CONFIG.is_stacked ? tile.of_matrix(warp / 4, args) : tile;
        const int left = IS_TRANSPOSED ? warp * COLUMNS : 0;
        if (IS_TRANSPOSED && left >= work.columns) return;
        repeat<SLICES, !C.is_long>([&](int number) {
            const int top = (IS_TRANSPOSED ? 0 : 16 * warp % Scheduler::ROWS) + number * ROWS;
            if (top >= work.rows) return;
            Slice slice{{}, int(work.rows) - top, min(int(work.columns) - left, COLUMNS),
                        Scheduler::CONFIG.ragged == GROUPS_ALONG_M && work.is_unowned,
                        W::IS_TRIANGULAR && work.is_mirrored};
            memcpy(slice.corner.index, work.corner.index, sizeof(work.corner.index));
            slice.corner.index[0] += top, slice.corner.index[1] += left;

            // The result comes last, as it may overwrite `c`.
            Epilogue::Outputs::each([&]<class A>(A) {
                Writer<Epilogue, W>::template write<A, IS_TRANSPOSED || !C.is_long>(
                    buffer, args, slice, [&](Math(&y)[2][V], int chunk) {
                        evaluate<A>(y, accumulator, number, chunk, args, slice, amax);
                    });
            });
        });
    }
};

} // namespace blasplan
