// A batch of small products whose sides are compiled in.
//
// Neighbouring threads share a matrix, so each byte comes from memory once and then from the L1
// cache. That needs neither shared memory nor a barrier, and works for any strides. But short
// unaligned rows move slowly that way. So where they make one run, a block takes whole matrices,
// and has that run in shared memory.

#pragma once

#include "common/staging.cuh"
#include "small/tile.cuh"

namespace blasplan {

constexpr int RUNTIME = 1 << 30; // in place of a stride that is not compiled in

struct FixedConfig {
    int m, n, k;
    int a_row, a_k, b_column, b_k; // strides
    int matrices;                  // of a block, if any are staged
    int a_size, b_size, out_size;  // of a staged matrix, or 0 for one that stays where it is
};

template <int KNOWN, class A> int64 stride_of(const auto &args, int axis) {
    return KNOWN == RUNTIME ? A::stride(args, axis) : KNOWN;
}

template <SmallTile T, FixedConfig C> struct ThreadGrid { // of one result
    static constexpr int ACROSS = (C.n + T.columns - 1) / T.columns;
    static constexpr int DOWN = (C.m + T.rows - 1) / T.rows, COUNT = ACROSS * DOWN;
};

template <SmallTile T, FixedConfig C, class A, class B, class Weight, class Epilogue, class Args>
void multiply_fixed(const Args &args, typename Args::Index thread, auto &amax) {
    using Math = Epilogue::Math;
    constexpr int ACROSS = ThreadGrid<T, C>::ACROSS, DOWN = ThreadGrid<T, C>::DOWN;
    constexpr int ROWS = T.rows, V = T.columns, GAP = T.is_striped ? ACROSS : 1;
    const int column = thread % ACROSS * (T.is_striped ? 1 : V), top = thread / ACROSS % DOWN;
    auto has_row = [&](int i) { return (i + 1) * DOWN <= C.m || top + i * DOWN < C.m; };
    auto has_column = [&](int j) { return C.n % V == 0 || column + j * GAP < C.n; };

    Place<Args, 0> at;
    at.template unravel<2>(args, thread / (ACROSS * DOWN));
    const int64 a_row = stride_of<C.a_row, A>(args, 1), a_k = stride_of<C.a_k, A>(args, Args::K);
    const int64 b_column = stride_of<C.b_column, B>(args, 0);
    const int64 b_k = stride_of<C.b_k, B>(args, Args::K);
    const int64 a_start = offset_of<A, 2>(args, at) + top * a_row;
    const int64 b_start = offset_of<B, 2>(args, at) + column * b_column;

    Math y[ROWS][V] = {};
#pragma unroll
    for (int k = 0; k < C.k; k += T.k) {
        Math a[ROWS][T.k], b[T.is_b_k_major ? V : T.k][T.is_b_k_major ? T.k : V];
#pragma unroll
        for (int i = 0; i < ROWS; ++i) // a row past the end reads the first again
            read<A>(a[i], args, a_start + (has_row(i) ? i * DOWN * a_row : 0) + k * a_k, a_k);
        apply_weight<Weight>(a, args, at, k);
#pragma unroll
        for (int i = 0; i < (T.is_b_k_major ? V : T.k); ++i) {
            if constexpr (T.is_b_k_major)
                read<B>(b[i], args, b_start + (has_column(i) ? i * GAP * b_column : 0) + k, 1);
            else read<B>(b[i], args, b_start + (k + i) * b_k, GAP * b_column, has_column);
        }
#pragma unroll
        for (int d = 0; d < T.k; ++d)
#pragma unroll
            for (int i = 0; i < ROWS; ++i)
#pragma unroll
                for (int j = 0; j < V; ++j)
                    multiply_add(y[i][j], a[i][d], T.is_b_k_major ? b[j][d] : b[d][j]);
    }

    at.index[0] = column, at.gap = GAP, at.end = C.n;
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
        at.index[1] = top + i * DOWN;
        if (has_row(i)) finish<Epilogue>(y[i], args, at, amax);
    }
}

// The block's matrices of an array, of SIZE elements each.
template <class A, int MATRICES, int SIZE> struct StagedMatrices {
    StagedRun<typename A::Type, MATRICES * SIZE> run;

    static int64 start() { return int64(blockIdx.x) * MATRICES * SIZE; }
    void stand_in(auto &args) {
        if constexpr (SIZE > 0) {
            const auto first = run.of(A::data(args) + start()) - start();
            args.data[A::slot] = reinterpret_cast<char *>(first), args.strides[A::slot][2] = SIZE;
        }
    }
    auto fetch(const auto &args, uint32 count) {
        if constexpr (SIZE == 0) return [] {};
        else return run.template fetch<THREADS>(A::data(args) + start(), count * SIZE);
    }
    void store(const auto &args, uint32 count) {
        if constexpr (SIZE > 0) run.template store<THREADS>(A::data(args) + start(), count * SIZE);
    }
};

template <SmallTile T, FixedConfig C, class A, class B, class Weight, class Epilogue, class Args>
void small_fixed(const Args &args) {
    using Index = Args::Index;
    pdl_wait();
    typename Epilogue::Amax amax;
    if constexpr (C.matrices > 0) {
        constexpr int EACH = ThreadGrid<T, C>::COUNT;
        __shared__ StagedMatrices<A, C.matrices, C.a_size> a;
        __shared__ StagedMatrices<B, C.matrices, C.b_size> b;
        __shared__ StagedMatrices<typename Epilogue::Result, C.matrices, C.out_size> out;
        const Index first = Index(blockIdx.x) * C.matrices;
        const uint32 count = min(Index(args.axes[2].extent) - first, Index(C.matrices));
        Args own = args;
        a.stand_in(own), b.stand_in(own), out.stand_in(own);
        const auto put_a = a.fetch(args, count);
        b.fetch(args, count)(), put_a();
        __syncthreads();
        if (threadIdx.x < count * EACH)
            multiply_fixed<T, C, A, B, Weight, Epilogue>(own, first * EACH + threadIdx.x, amax);
        __syncthreads();
        out.store(args, count);
    } else if (const Index thread = global_thread<Args>(); thread < Index(args.count)) {
        multiply_fixed<T, C, A, B, Weight, Epilogue>(args, thread, amax);
    }
    amax.close();
}

} // namespace blasplan
