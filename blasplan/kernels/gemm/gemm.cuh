// A GEMM is a scheduler, a mainloop and an epilogue. Producer warps fill a pipeline in shared
// memory, and consumer warps multiply and store. Extents are arguments. A mainloop has:
//
//   Scheduler, Storage     its scheduler, and its part of shared memory, which comes first
//   Sum                    the type of its sums
//   WARPS, ACCUMULATORS    the consumer warps that cover a tile, and the real numbers of each lane;
//                          of complex sums, the imaginary parts come after all the real ones
//   K_GROUPS               how many such sets of warps there are, each with some of the k-tiles
//   IS_TRANSPOSED          whether it accumulates the transpose of a tile
//   PRODUCER_REGISTERS, CONSUMER_REGISTERS    after register reallocation, or 0 for none
//   init()                 sets up its barriers; every thread calls it
//   produce(args, maps, producer)             all that a producer warp does, with its PDL wait
//   Mainloop(warp)         a consumer's state
//   multiply(accumulator, args, work, first, last)    which sums those k-tiles, from zero

#pragma once

#include "gemm/scheduler.cuh"
#include "gemm/split_k.cuh"
#include "gemm/store.cuh"
#include "gemm/stream_k.cuh"
#include "gemm/tma.cuh"
#include "gemm/triangular.cuh"

namespace blasplan {

struct GemmConfig {
    StoreConfig store;
    int long_k;       // past which a sum is promoted, or 0 if none can be that long
    int shared_bytes; // that the launch asks for
};

template <int LONG_K, class Mainloop, class Real, int COUNT>
void accumulate(Real (&accumulator)[COUNT], Mainloop &mainloop, const auto &args,
                const auto &work) {
    if constexpr (LONG_K == 0) {
        mainloop.multiply(accumulator, args, work, work.first, work.last);
    } else {
        constexpr int TILE_K = Mainloop::Scheduler::TILE.k, LONG = LONG_K / TILE_K;
        const uint32 span = work.last - work.first > LONG ? min(PROMOTED_K / TILE_K, LONG) : LONG;
        volatile Real total[COUNT]; // in local memory: it is seldom used, and no register is free
#pragma unroll 1
        for (uint32 first = work.first;; first += span) {
            mainloop.multiply(accumulator, args, work, first, min(first + span, work.last));
            if (first > work.first) {
#pragma unroll
                for (int i = 0; i < COUNT; ++i) accumulator[i] += total[i];
            }
            if (first + span >= work.last) break;
#pragma unroll
            for (int i = 0; i < COUNT; ++i) total[i] = accumulator[i];
        }
    }
}

// See prefetching.cuh.
template <class Epilogue> void prefetch_for(const auto &args, const auto &work, uint32 warp) {
    if constexpr (requires { typename Epilogue::Prefetched; }) Epilogue::prefetch(args, work, warp);
}

template <GemmConfig C, class Mainloop, class Epilogue>
void gemm(const auto &args, const TensorMap &a, const TensorMap &b, const TensorMap &b_up) {
    using Reduction = SplitK<Mainloop>;
    using Output = Store<Mainloop, Epilogue, C.store>;
    constexpr int WARPS = Mainloop::WARPS, CONSUMERS = Mainloop::K_GROUPS * WARPS;
    constexpr int WARP_BYTES =
        Reduction::WARP_BYTES > Output::WARP_BYTES ? Reduction::WARP_BYTES : Output::WARP_BYTES;
    struct Shared {
        Mainloop::Storage mainloop;
        alignas(16) char buffers[WARPS][WARP_BYTES ? WARP_BYTES : 16];
    };
    static_assert(sizeof(Shared) <= C.shared_bytes, "the step counts less than there is");

    Mainloop::init();
    __syncthreads();
    if (const uint32 own = warp(); own >= CONSUMERS) {
        if constexpr (Mainloop::PRODUCER_REGISTERS)
            asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Mainloop::PRODUCER_REGISTERS));
        Mainloop::produce(args, {a, b, b_up}, own - CONSUMERS);
    } else {
        if constexpr (Mainloop::CONSUMER_REGISTERS)
            asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Mainloop::CONSUMER_REGISTERS));
        const uint32 group = CONSUMERS > WARPS ? own / WARPS : 0, number = own - group * WARPS;
        Mainloop mainloop(own);
        typename Output::State state;
        pdl_wait();
        Mainloop::Scheduler::each_tile(args, [&](const auto &args, const auto &work) {
            typename Output::Accumulator accumulator;
            char *buffer = shared<Shared>().buffers[number];
            prefetch_for<Epilogue>(args, work, number);
            accumulate<C.long_k>(accumulator, mainloop, args, work);
            if (!Reduction::reduce(accumulator, group, number, buffer)) return;
            if constexpr (Mainloop::Scheduler::CONFIG.is_stream_k)
                if (!Mainloop::Scheduler::template fix_up<WARPS>(accumulator, args, work, number))
                    return;
            if constexpr (Mainloop::Scheduler::CONFIG.symmetry == ASYMMETRIC)
                Output::run(accumulator, args, Reduction::share_of(work), number, buffer, state);
            else store_both_triangles<Output>(accumulator, args, work, number, buffer, state);
        });
        Reduction::close();
        state.close();
    }
}

template <GemmConfig C, class Mainloop, class Epilogue>
void gemm(const auto &args, const TensorMap &a, const TensorMap &b) {
    gemm<C, Mainloop, Epilogue>(args, a, b, b);
}

template <class Condition, GemmConfig C, class Mainloop, class Epilogue>
void gemm_if(const auto &args, const auto &...maps) {
    pdl_wait<false>();
    if (read<Condition, float>(args, 0) != 0) gemm<C, Mainloop, Epilogue>(args, maps...);
}

} // namespace blasplan
