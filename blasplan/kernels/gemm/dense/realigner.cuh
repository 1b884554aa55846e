// Shifting the rows of a 16-bit panel into place, where they start past a 16-byte boundary.

#pragma once

#include "gemm/panels.cuh"

namespace blasplan {

// The consumers do this, in place, so that the producers never wait for memory.
template <class Operand, int WARPGROUPS> struct Realigner {
    static constexpr int PANELS = Operand::OVERHANGS;
    static constexpr int ROUNDS = (PANELS + WARPGROUPS - 1) / WARPGROUPS;
    uint32 skews = 0; // four bits for each round, of which the highest says that there is a panel

    Realigner(const Operand &operand, uint32 warp) {
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round)
            if (const int panel = round * WARPGROUPS + warp / 4;
                (PANELS % WARPGROUPS == 0 || panel < PANELS) && operand.extent(panel) > 0)
                skews |= (8 + operand.source(panel, operand.work.start).skew()) << 4 * round;
    }

    void realign(Panel *panels, Overhang *overhangs, uint32 warp) const {
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round) {
            const uint32 panel = round * WARPGROUPS + warp / 4, skew = skews >> 4 * round;
            if (!(skew & 8)) continue;
            const auto at = [&](int piece) {
                return reinterpret_cast<uint4 *>(panels[panel].piece(top_row(), piece));
            };
            const bool is_last = own_piece() == 7;
            uint4 *low = at(own_piece()), found[4];
            const uint4 *high = is_last ? &overhangs[panel][top_row()] : at(own_piece() + 1);
#pragma unroll
            for (int i = 0; i < 4; ++i)
                found[i] = realigned(low[128 * i], high[(is_last ? 16 : 128) * i], skew);
            __syncwarp();
#pragma unroll
            for (int i = 0; i < 4; ++i) low[128 * i] = found[i];
        }
    }
};

} // namespace blasplan
