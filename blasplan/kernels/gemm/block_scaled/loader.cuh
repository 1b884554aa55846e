// Loading an operand's scales beside its panels, by a warpgroup.

#pragma once

#include "gemm/panel_loader.cuh"

namespace blasplan {

// What shares a scale. An extent of 0 is the whole axis.
struct ScaleBlock {
    int rows, k;
    bool is_in_fours; // a row's scales, one for each k-tile, are aligned vectors of four
};

template <int EXTENT> int64 block_of(uint32 index) {
    if constexpr (EXTENT) return index / EXTENT;
    else return 0;
}

// A stage has a float32 scale for EVERY so many rows of the operand.
template <class Operand, class Scales, ScaleBlock BLOCK, int EVERY>
struct ScaledLoader : Loader<Operand, 4> {
    using Base = ScaledLoader::Loader;
    using Base::operand, Base::thread;
    using Scale = Scales::Type;
    static constexpr int COUNT = 64 * Operand::COUNT / EVERY, TURNS = (COUNT + 127) / 128;

    const Scale *sources[TURNS]; // at the start of K, or null for a row that does not exist
    mutable float4 ahead[TURNS] = {};

    ScaledLoader(const Operand &operand) : Base(operand) {
        const auto &args = operand.args;
#pragma unroll
        for (int i = 0; i < TURNS * Scales::present; ++i) {
            const uint32 place = (thread() + 128 * i) % COUNT * EVERY;
            const int panel = place / 64, row = place % 64;
            const int64 index = Operand::Indices::present ? operand.gathered(panel, row)
                                                          : operand.origin(panel) + row;
            const char *data = Operand::is_up(panel) ? args.data[Scales::slot + Operand::HAS_UP]
                                                     : args.data[Scales::slot];
            const Scale *source = reinterpret_cast<const Scale *>(data) +
                                  offset_of<Scales, 2>(args, operand.work.corner) +
                                  block_of<BLOCK.rows>(index) * Scales::stride(args, Operand::AXIS);
            sources[i] = row < operand.extent(panel) && index >= 0 ? source : nullptr;
        }
    }

    // A k-tile is over so soon that one warp could not start all its loads, so each has a panel.
    void start(Panel *panels, const TensorMaps &maps, uint32 k, Barrier &full,
               uint32 producer) const {
        if constexpr (Operand::METHOD != TMA) return Base::start(panels, maps, k, full);
        const int panel = Operand::AXIS ? producer : 3 - producer;
        if (panel >= Operand::COUNT || operand.extent(panel) <= 0 || !is_elected()) return;
        full.expect(operand.tma_bytes());
        const TensorMap &map = !Operand::AXIS ? maps.a : Operand::is_up(panel) ? maps.b_up : maps.b;
        TmaMatrix<typename Operand::A>(operand.args, operand.work.corner)
            .load(map, panels + panel, k, operand.origin(panel), full);
    }

    // A load from 32 rows takes 32 turns of the memory that wgmma reads too, so it should bring the
    // scales of four k-tiles. The first few come singly, as nothing then waits for a register.
    void start_scales(float (&target)[COUNT], uint32 k) const {
        const int64 offset = block_of<BLOCK.k>(k) * Scales::stride(operand.args, Operand::Args::K);
        const uint32 k_tile = k / 128;
#pragma unroll
        for (int i = 0; i < TURNS; ++i) {
            const uint32 own = thread() + 128 * i;
            if (COUNT % 128 && own >= COUNT) return;
            if constexpr (!Scales::present) {
                target[own] = 1;
            } else if constexpr (!same<Scale, float> || Scales::neg) {
                target[own] = sources[i] ? value_of<Scales, float>(sources[i][offset]) : 0;
            } else {
                float4 &four = ahead[i];
                if (BLOCK.is_in_fours && k_tile / 4 > operand.work.first / 4)
                    target[own] = four.x, four = {four.y, four.z, four.w, 0};
                else
                    cp_async_if(sources[i], reinterpret_cast<char *>(target + own),
                                sources[i] + offset);
                const bool ends_four = k_tile % 4 == 3 && k_tile + 1 < operand.work.last;
                if (BLOCK.is_in_fours && ends_four && sources[i])
                    four = *reinterpret_cast<const float4 *>(sources[i] + k_tile + 1);
            }
        }
    }

    static void close() { asm volatile("cp.async.wait_all;" ::: "memory"); }
};

} // namespace blasplan
