// The best few elements of a row, in order. LANES neighbouring lanes share the row and the list,
// and each has a run of the list's entries. Few elements beat the last entry, so most are only
// compared with it. A whole warp calls each function.

#pragma once

#include "common/warp.cuh"
#include "reduce/states.cuh"

namespace blasplan {

template <class W, bool IS_LARGEST, int WIDTH, int LANES> struct TopK {
    using O = Order<W, IS_LARGEST>;
    using Key = Unsigned<sizeof(W)>; // a better value has a larger one
    static constexpr Key SIGN = Key(1) << 8 * sizeof(W) - 1, FLIP = IS_LARGEST ? 0 : ~Key(0);
    static constexpr int EACH = (WIDTH + LANES - 1) / LANES, LAST = WIDTH - 1;
    static constexpr uint32 EMPTY = 0x7fffffff;

    Key keys[EACH];
    uint32 positions[EACH];
    W threshold = neutral(); // the last entry
    bool is_full = false;

    TopK() {
#pragma unroll
        for (int i = 0; i < EACH; ++i) keys[i] = key_of(neutral()), positions[i] = EMPTY;
    }

    static W neutral() { return O::worst(); }

    static Key key_of(W x) {
        if constexpr (is_real<W>) {
            const Key word = word_of(x + W(0)); // which makes the two zeros one
            return x != x ? ~Key(0) : (word & SIGN ? ~word : word | SIGN) ^ FLIP;
        } else {
            return Key(x) ^ SIGN ^ FLIP;
        }
    }
    W result(int i) const {
        const Key key = keys[i] ^ FLIP;
        if constexpr (is_real<W>) return from_word(key & SIGN ? key ^ SIGN : ~key);
        else return key ^ SIGN;
    }

    // Each entry that it beats moves down by one.
    void insert(Key key, uint32 position) {
        const auto beats = [&](Key other, uint32 at) {
            return key > other | key == other & position < at;
        };
        Key above = __shfl_up_sync(~0u, keys[EACH - 1], 1, LANES);
        uint32 above_at = __shfl_up_sync(~0u, positions[EACH - 1], 1, LANES);
        bool moves = lane() % LANES > 0 & beats(above, above_at);
#pragma unroll
        for (int i = 0; i < EACH; ++i) {
            const Key own = keys[i];
            const uint32 at = positions[i];
            const bool leaves = beats(own, at);
            if (leaves) keys[i] = moves ? above : key, positions[i] = moves ? above_at : position;
            above = own, above_at = at, moves = leaves;
        }
    }

    // An element that only equals the last entry comes after it, and so loses.
    template <class P> void add(const W (&y)[P::V], int first, auto has) {
        if (!__any_sync(~0u, has(0) & (!is_full | O::may_beat(best_of<O>(y), threshold)))) return;
        uint32 pending = 0;
#pragma unroll
        for (int j = 0; j < P::V; ++j)
            pending |= uint32(has(j) & (!is_full | O::may_beat(y[j], threshold))) << j;
#pragma unroll 1
        while (const uint32 lanes = __ballot_sync(~0u, pending)) {
            const uint32 own = lanes >> lane() / LANES * LANES & ~0u >> 32 - LANES;
            const uint32 giver = __ffs(own) - 1, number = __ffs(pending) - 1;
            W x = y[0];
#pragma unroll
            for (int j = 1; j < P::V; ++j) x = number == j ? y[j] : x;
            const Key key = __shfl_sync(~0u, key_of(x), giver, LANES);
            const uint32 position = __shfl_sync(~0u, first + P::offset(number), giver, LANES);
            if (giver == lane() % LANES) pending &= pending - 1;
            insert(own ? key : 0, own ? position : EMPTY);
        }
        threshold = __shfl_sync(~0u, result(LAST % EACH), LAST / EACH, LANES);
        is_full = __shfl_sync(~0u, positions[LAST % EACH], LAST / EACH, LANES) != EMPTY;
    }
};

} // namespace blasplan
