// A lane's share of a stage of weights, from shared memory to registers. It is the layout of the
// tensor cores' first operand: of each 16 terms of a row, lane t of a quad has 2t and 2t + 1, which
// are its first pair, and 2t + 8 and 2t + 9.

inline uint32 in_quad() { return threadIdx.x % 4; }

// The first of a lane's two weight rows. The other is 8 further on.
inline uint32 first_row() { return threadIdx.x / 32 % TEAM_WARPS * 16 + lane() / 4; }

template <class T> T read_shared(uint32 address, int offset = 0) {
    const auto base = static_cast<const char *>(__cvta_shared_to_generic(address));
    return *reinterpret_cast<const T *>(base + offset);
}

// One row. A `step` is 16 terms, and is always a constant: so the arrays here are registers, and
// each lives only from its load to its last use.
struct CodeRow {
    static constexpr int SLAB_WORDS = (SLAB > GROUP ? SLAB / GROUP : 1) * GROUP_WORDS;
    static constexpr int AT_ONCE = SLAB_WORDS > 4 ? 4 : SLAB_WORDS ? SLAB_WORDS : 1;
    struct alignas(4 * AT_ONCE) Words {
        uint32 each[AT_ONCE];
    };

    uint32 first; // the address of the lane's first row, from which all others are constants
    int further;
    const Words *scales;
    uint32 loaded[PLANES][DEPTH / 16][2];
    Words words[GROUPS * GROUP_WORDS / AT_ONCE + 1];

    CodeRow(uint32 slot, int which) : further(8 * which * PITCH) {
        first = in_shared(shared().codes[slot][first_row()]) + place_of_code(lane() / 4, 0);
        const char *own = shared().scales[SCALE_PITCH ? slot * TILE_N + first_row() : 0];
        scales = reinterpret_cast<const Words *>(own + 8 * which * SCALE_PITCH);
    }

    template <class T> T read(int byte, uint32 own = 0) const {
        if constexpr (PITCH != 128) return read_shared<T>(first + own, byte + further);
        else return read_shared<T>(first + own ^ byte & ~15, byte % 16 + further);
    }

    // Where a plane has a byte for each term, several steps may share the same 16 bytes.
    template <class P> static constexpr bool by_bytes = P::run > 1 || P::bits == 8;

    // Load what no earlier step has needed.
    void fetch(int step) {
        unrolled<PLANES>([&](auto p) {
            using P = Plane<p>;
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
        for (int term = 16 * step; term < 16 * step + 16; term += 8) {
            const int at = term / GROUP * GROUP_WORDS;
            if (GROUP_WORDS && term % GROUP == 0 && at % AT_ONCE == 0)
                words[at / AT_ONCE] = scales[at / AT_ONCE];
        }
    }

    // Word `i` of the group that one of the lane's pairs lies in.
    uint32 word(int step, int pair, int i) const {
        const int at = (16 * step + 8 * pair) / GROUP * GROUP_WORDS + i;
        return words[at / AT_ONCE].each[at % AT_ONCE];
    }

    // One plane's bits of the lane's four codes, each in its byte, with other bits around them.
    template <int NUMBER> uint32 plane(int step) const {
        using P = Plane<NUMBER>;
        const auto &own = loaded[NUMBER];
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
        unrolled<PLANES>([&](auto p) {
            four |= plane<p>(step) & 0x01010101u * ((1 << Plane<p>::bits) - 1 << Plane<p>::low);
        });
        return four;
    }
};
