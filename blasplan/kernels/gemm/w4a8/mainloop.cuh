// The mainloop for 4-bit weights and FP8 activations. Its producers are those of the mixed-input
// mainloop. The tensor cores keep few bits of an FP8 sum, so that of each k-tile is promoted: added
// to a float32 total, in the units of its weights. Two warpgroups take turns at the tensor cores,
// and each decodes and promotes while they serve the other.

#pragma once

#include "gemm/mixed_input/mainloop.cuh"
#include "gemm/w4a8/decoder.cuh"

namespace blasplan {

// A warpgroup passes its turn once it has issued TURN of four instructions. With 0 it takes none.
template <class S, MixedInputConfig C, int TURN, class A, class AScales, class W>
struct W4A8Mainloop : MixedInputMainloop<S, C, A, Absent, W> {
    using Base = MixedInputMainloop<S, C, A, Absent, W>;
    using L = Base::L;
    using Base::ACCUMULATORS, Base::storage, Base::state, Base::a_state;
    static constexpr int CONSUMER_REGISTERS = 216, PRODUCER_REGISTERS = 72;

    const uint32 warpgroup;

    W4A8Mainloop(uint32 warp) : Base(warp), warpgroup(warp / 4) {
        if (TURN && warpgroup) pass_turn();
    }
    void wait_turn() const { asm volatile("bar.sync %0, 256;" ::"r"(2 + warpgroup)); }
    void pass_turn() const { asm volatile("bar.arrive %0, 256;" ::"r"(3 - warpgroup)); }

    // Half of a k-tile.
    template <bool ADDS, int COUNT>
    void issue(uint32 (&partial)[COUNT], const Fragments &fragments) const {
        const uint64 panel = wgmma_descriptor(in_shared(storage().a[a_state.stage]));
        if constexpr (TURN) wait_turn();
        wgmma_commit([&] {
            unrolled<4>([&](auto i) {
                TensorCore<typename L::Input>::template wgmma<2 * COUNT, ADDS || i != 0>(
                    partial, fragments[i], panel + 2 * i);
                if constexpr (i + 1 == TURN) pass_turn();
            });
        });
    }

    // Some k-tiles, of so many rows. The last tile of a group is seldom full, but under 96 rows
    // decoding takes longer than multiplying.
    template <int HEIGHT> void add(float (&total)[ACCUMULATORS], uint32 count, uint32 rows) {
        if constexpr (constexpr int LOWER = HEIGHT - C.row_step; LOWER >= 96)
            if (rows <= LOWER) return add<LOWER>(total, count, rows);
        auto &of_weights = storage().weights;
        auto &of_a = storage().activations;
        NibbleDecoder<L> weights;
        uint32 partial[HEIGHT / 2];
        Fragments early, late;
        of_weights.wait_full(state), weights.fetch(state.stage, 0), weights.decode(early);
        of_a.wait_full(a_state);
        // The waits lie where they keep the assembler from moving much decoding into a turn. The
        // last k-tile has no next one to wait for and to decode, so it does that to its own again.
#pragma unroll 1
        for (; count; --count) {
            const uint32 stage = state.stage;
            Barrier &first_half = of_a.empty[a_state.stage];
            issue<false>(partial, early);
            state.advance(count > 1), of_weights.wait_full(state);
            weights.fetch(stage, 1), weights.decode(late), weights.fetch(state.stage, 0);
            a_state.advance();
            Barrier &second_half = of_a.wait_full(a_state);
            issue<true>(partial, late);
            asm volatile("wgmma.wait_group.sync.aligned 1;");
            first_half.arrive(), weights.decode(early);
            const float units[] = {weights.unit(stage, 0), weights.unit(stage, 1)};
            a_state.advance(count > 1), of_a.wait_full(a_state);
            wgmma_wait(partial), second_half.arrive(), of_weights.empty[stage].arrive();
#pragma unroll
            for (int i = 0; i < HEIGHT / 2; ++i)
                total[i] = fmaf(from_word(partial[i]), units[i / 2 % 2], total[i]);
        }
        state.advance(), a_state.advance();
    }

    void multiply(float (&total)[ACCUMULATORS], const S::Args &args, const S::Work &work,
                  uint32 first, uint32 last) {
#pragma unroll
        for (float &x : total) x = 0;
        if (first >= last) return;
        // A warp holds the scales of the activations between its lanes.
        float of_rows[(L::TILE_M + 31) / 32];
        const float *scales = AScales::data(args) + offset_of<AScales, 2>(args, work.corner);
#pragma unroll
        for (int i = 0; 32 * i < L::TILE_M; ++i)
            of_rows[i] = scales[work.corner.index[0] + min(32 * i + lane(), work.rows - 1)];
        add<L::TILE_M>(total, last - first, work.rows);
#pragma unroll
        for (int i = 0; i < ACCUMULATORS / 2; ++i) {
            const int j = i / 2, odd = i % 2;
            const float scale = __shfl_sync(~0u, of_rows[j / 4], j % 4 * 8 + 2 * in_quad() + odd);
            total[4 * j + odd] *= scale, total[4 * j + 2 + odd] *= scale;
        }
    }
};

} // namespace blasplan
