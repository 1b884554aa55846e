// The mainloop on the tensor cores for float64. It serves float64 and complex128, and their 32-bit
// kin too, which it widens. A warp takes each 16 rows, and loads its fragments itself.

#pragma once

#include "common/mma.cuh"
#include "gemm/gemm.cuh"
#include "gemm/panel_loader.cuh"

namespace blasplan {

struct DoubleConfig {
    int stages, producer_warps;
    Loading a, b;
};

template <class S, DoubleConfig C, class A, class B, class AIndex, class BIndex>
struct DoubleMainloop {
    using Scheduler = S;
    using Args = S::Args;
    using Work = S::Work;
    using PanelsOfA = Panels<S, 0, A, AIndex, C.a>;
    using PanelsOfB = Panels<S, 1, B, BIndex, C.b>;
    using LoaderOfA = Loader<PanelsOfA, C.producer_warps>;
    using LoaderOfB = Loader<PanelsOfB, C.producer_warps>;
    using Piece = PanelsOfA::Part[16 / sizeof(typename PanelsOfA::Part)];
    static constexpr bool IS_COMPLEX = is_complex<typename A::Type>;
    static constexpr bool USES_TMA = C.a.method == TMA || C.b.method == TMA;
    static constexpr int TILE_N = S::TILE.n;
    static_assert(same<typename A::Type, typename B::Type>);

    using Sum = Either<IS_COMPLEX, complex128, double>;
    static constexpr int WARPS = S::TILE.m / 16, ACCUMULATORS = TILE_N / 2 << IS_COMPLEX,
                         K_GROUPS = 1;
    static constexpr bool IS_TRANSPOSED = false, IS_LARGE = WARPS * ACCUMULATORS > 256;
    static constexpr int PRODUCER_REGISTERS = 88 * IS_LARGE, CONSUMER_REGISTERS = 208 * IS_LARGE;

    struct Stage {
        Panel a[PanelsOfA::COUNT], b[PanelsOfB::COUNT];
    };
    struct Storage {
        Stage stages[C.stages];
        Pipeline<C.stages, PanelsOfA::BY_TMA_ALONE && PanelsOfB::BY_TMA_ALONE> pipeline;
    };
    static Storage &storage() { return shared<Storage>(); }

    static void init() {
        if (threadIdx.x == 0) storage().pipeline.init(C.producer_warps, WARPS);
        if constexpr (USES_TMA) fence_async_proxy();
    }

    static void produce(const Args &args, const TensorMaps &maps, uint32 producer) {
        if (producer >= C.producer_warps) return;
        PipelineState<C.stages> state;
        each_k_tile<S, LoaderOfA, LoaderOfB>(args, maps, [&](auto &a, auto &b, uint32 k) {
            Barrier &full = storage().pipeline.wait_empty(state);
            Stage &stage = storage().stages[state.stage];
            b.start(stage.b, maps, k, full), a.start(stage.a, maps, k, full);
            if (a.copies(k) || b.copies(k)) full.expect_cp_async();
            storage().pipeline.arrive(full);
            state.advance();
        });
    }

    static constexpr int PIECE = PanelsOfA::PIECE;
    const uint32 warp, k = PIECE * piece_of_k(lane() % 4, 0);
    const uint32 in_a = kept(PanelsOfA::offset(16 * warp + lane() / 4, k));
    const uint32 in_b = kept(PanelsOfB::offset(lane() / 4, k));
    PipelineState<C.stages> state;

    DoubleMainloop(uint32 warp) : warp(warp) {}

    static void add(double *sums, const Piece &upper, const Piece &lower, const Piece &b) {
#pragma unroll
        for (int i = 0; i < sizeof(Piece) / sizeof(*b); i += 2) {
            const auto two = [&](const Piece &x) { return double2{x[i], x[i + 1]}; };
            if constexpr (IS_COMPLEX) mma(sums, sums + TILE_N / 2, two(upper), two(lower), two(b));
            else mma(sums, two(upper), two(lower), two(b));
        }
    }

    // The instruction wants the two rows' elements side by side, so they are loaded one by one.
    template <int COLUMNS> void add(double (&accumulator)[ACCUMULATORS]) const {
        Stage &stage = *storage().stages;
        const uint32 in_a = this->in_a + state.stage * sizeof(Stage),
                     in_b = this->in_b + state.stage * sizeof(Stage);
#pragma unroll
        for (int k = 0; k < S::TILE.k; k += 4 * PIECE) {
            Piece upper, lower, b;
            PanelsOfA::template load<PIECE != 2 && !C.a.is_mn_major>(upper, stage.a, in_a, 0, k);
            PanelsOfA::template load<PIECE != 2 && !C.a.is_mn_major>(lower, stage.a, in_a, 8, k);
#pragma unroll
            for (int j = 0; j < COLUMNS / 8; ++j) {
                PanelsOfB::load(b, stage.b, in_b, 8 * j, k);
                add(&accumulator[4 * j], upper, lower, b);
            }
        }
    }

    template <int COLUMNS> void add(double (&accumulator)[ACCUMULATORS], uint32 k_tiles) {
#pragma unroll 1
        for (; k_tiles; --k_tiles, state.advance()) {
            Barrier &empty = storage().pipeline.wait_full(state);
            if constexpr (COLUMNS) add<COLUMNS>(accumulator);
            // A barrier does not order these loads before TMA's next stores.
            if constexpr (USES_TMA) fence_async_proxy();
            storage().pipeline.arrive(empty);
        }
    }

    // It skips the rows and the columns that are not there, as small matrices have many.
    void multiply(double (&accumulator)[ACCUMULATORS], const Args &, const Work &work, uint32 first,
                  uint32 last) {
#pragma unroll
        for (double &x : accumulator) x = 0;
        constexpr int UNIT = S::TILE.is_gated ? TILE_N : 16;
        const uint32 units = 16 * warp < work.rows ? (work.columns + UNIT - 1) / UNIT : 0;
        unrolled<TILE_N / UNIT + 1>([&](auto n) {
            if (units == n) add<n * UNIT>(accumulator, last - first);
        });
    }
};

} // namespace blasplan
