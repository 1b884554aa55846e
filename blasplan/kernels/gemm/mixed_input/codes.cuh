// A lane's share of a stage of weights, from shared memory to registers. It is the layout of the
// tensor cores' first operand: of each 16 of K, lane t of a quad has 2t and 2t + 1, which are its
// first pair, and 2t + 8 and 2t + 9.

#pragma once

#include "gemm/mixed_input/layout.cuh"

namespace blasplan {

inline uint32 in_quad() { return threadIdx.x % 4; }

template <class T> T read_shared(uint32 address, int offset = 0) {
    const auto base = static_cast<const char *>(__cvta_shared_to_generic(address));
    return *reinterpret_cast<const T *>(base + offset);
}

// One of a lane's two rows. A `step` is 16 of K, and is always a constant: so the arrays here are
// registers, and each lives only from its load to its last use.
template <class L> struct CodeRow {
    using W = L::W;
    static constexpr int GROUP_K = L::C.group_k, GROUP_WORDS = L::C.group_words;
    static constexpr int PITCH = L::C.code_pitch, SCALE_PITCH = L::C.scale_pitch;
    static constexpr int BLOCK_WORDS = (K_BLOCK > GROUP_K ? K_BLOCK / GROUP_K : 1) * GROUP_WORDS;
    static constexpr int AT_ONCE = BLOCK_WORDS > 4 ? 4 : BLOCK_WORDS ? BLOCK_WORDS : 1;
    using Words = Vector<uint32, AT_ONCE, 4 * AT_ONCE>;

    // From the first row to the second. Under a gate they are the same row of both halves.
    static constexpr int SECOND = L::HALVES > 1 ? L::COLUMNS : 8;

    uint32 first; // the address of the lane's first row, from which all others are constants
    int further;
    const Words *scales;
    uint32 loaded[W::PLANES][L::TILE_K / 16][2];
    Words words[L::GROUPS * GROUP_WORDS / AT_ONCE + 1];

    CodeRow(uint32 stage, int which) : further(SECOND * which * PITCH) {
        const uint32 row = threadIdx.x / 32 % L::WARPS * (16 / L::HALVES) + lane() / 4;
        first = in_shared(L::storage().codes[stage][row]) + L::place_of_code(lane() / 4, 0);
        const char *own = L::storage().scales[SCALE_PITCH ? stage * L::TILE_N + row : 0];
        scales = reinterpret_cast<const Words *>(own + SECOND * which * SCALE_PITCH);
    }

    template <class T> T read(int byte, uint32 own = 0) const {
        if constexpr (PITCH != 128) return read_shared<T>(first + own, byte + further);
        else return read_shared<T>(first + own ^ byte & ~15, byte % 16 + further);
    }

    // Where a plane has a byte for each value, several steps may share the same 16 bytes.
    template <class P> static constexpr bool by_bytes = P::run > 1 || P::bits == 8;

    // Load what no earlier step has needed.
    void fetch(int step) {
        unrolled<W::PLANES>([&](auto p) {
            using P = W::template PlaneAt<p>;
            const int byte = P::byte(16 * step);
            auto &own = loaded[p];
            if constexpr (by_bytes<P>) {
                if (P::shift(16 * step) != 0) return;
                own[byte / 16][0] = read<uint16>(byte, 2 * in_quad());
                own[byte / 16][1] = read<uint16>(byte + 8, 2 * in_quad());
            } else if (step % 2 == 0 && P::bits == 4) {
                const uint4 block = read<uint4>(byte);
                own[step][0] = block.x, own[step][1] = block.y;
                own[step + 1][0] = block.z, own[step + 1][1] = block.w;
            } else if (step % 2 == 0) {
                own[step][0] = read<uint32>(byte);
            }
        });
#pragma unroll
        for (int k = 16 * step; k < 16 * step + 16; k += 8) {
            const int at = k / GROUP_K * GROUP_WORDS;
            if (GROUP_WORDS && k % GROUP_K == 0 && at % AT_ONCE == 0)
                words[at / AT_ONCE] = scales[at / AT_ONCE];
        }
    }

    // Word `i` of the group that one of the lane's pairs lies in.
    uint32 word(int step, int pair, int i) const {
        const int at = (16 * step + 8 * pair) / GROUP_K * GROUP_WORDS + i;
        return words[at / AT_ONCE].elements[at % AT_ONCE];
    }

    // One plane's bits of the lane's four codes, each in its byte, with other bits around them.
    template <class P> static uint32 plane(const auto &own, int step) {
        if constexpr (by_bytes<P>) {
            const int at = P::byte(16 * step) / 16, shift = P::shift(16 * step) - P::low;
            const uint32 four = __byte_perm(own[at][0], own[at][1], 0x5410);
            return shift > 0 ? four >> shift : four << -shift;
        } else if constexpr (P::bits == 4) {
            const uint32 both =
                __byte_perm(own[step][0], own[step][1], 0x4400 + 0x1111 * in_quad());
            return both & 0x00ff00ff | both >> 4 & 0xff00ff00;
        } else {
            const uint32 bits = own[step - step % 2][0] >> 2 * in_quad() & 0x03030303;
            return __byte_perm(bits, 0, step % 2 ? 0x4342 : 0x4140) * (0x81 << P::low);
        }
    }

    // The lane's four codes, one to a byte.
    uint32 codes(int step) const {
        uint32 four = 0;
        unrolled<W::PLANES>([&](auto p) {
            using P = W::template PlaneAt<p>;
            four |= plane<P>(loaded[p], step) & 0x01010101u * ((1 << P::bits) - 1 << P::low);
        });
        return four;
    }
};

} // namespace blasplan
