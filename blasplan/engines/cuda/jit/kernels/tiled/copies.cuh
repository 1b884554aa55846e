// Loaders for activations and codes: by the copy engine, or else by threads. Both leave zeros
// wherever a stage reaches past its array.

struct alignas(64) TensorMap {
    char bytes[128];
};

// Whether this is the one lane of its warp that is to drive the copy engine.
inline bool is_elected() {
    uint32 is = 0;
    if constexpr (MAPS_A || MAPS_CODES)
        asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(is));
    return is;
}

// A box of a tensor map, at `term` along K. The map has one entry along a broadcast axis.
template <class Op, int AXIS> struct Box {
    const TensorMap &map;
    uint32 at[3];

    Box(const TensorMap &map, const Args &args, const Work &work) : map(map) {
        at[0] = work.corner.index[AXIS];
        for (int d = 2; d < 4; ++d)
            at[d - 1] = args.strides[Op::slot][d] ? work.corner.index[d] : 0;
    }
    void copy(void *target, uint32 term, Barrier &full) const {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(in_shared(target)),
                     "l"(&map), "r"(term), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(in_shared(&full))
                     : "memory");
    }
    void prefetch(uint32 term) const {
        asm volatile(
            "cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
            "r"(term), "r"(at[0]), "r"(at[1]), "r"(at[2]));
    }
};

// Copy SIZE bytes, of which only the first `inside` exist.
template <int SIZE> void copy_piece(char *target, const char *source, uint32 inside) {
    if constexpr (SIZE == 16) {
        asm volatile(
            "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(in_shared(target)),
            "l"(source), "r"(inside));
    } else if constexpr (SIZE >= 4) {
        asm volatile(
            "cp.async.ca.shared.global.L2::256B [%0], [%1], %3, %2;" ::"r"(in_shared(target)),
            "l"(source), "r"(inside), "n"(SIZE));
    } else {
        *reinterpret_cast<Unsigned<SIZE> *>(target) =
            inside ? *reinterpret_cast<const Unsigned<SIZE> *>(source) : 0;
    }
}

// SHARERS threads, of which this is number `own`, copy WIDTH bytes of ROWS rows, from byte `first`.
// Only `count` rows of `length` bytes exist.
template <int SIZE, int ROWS, int WIDTH, int SHARERS, class I, class Source, class Target>
void copy_rows(uint32 own, uint32 count, I first, I length, Source source, Target target) {
    constexpr int across = WIDTH / SIZE;
#pragma unroll SIZE < 4 ? 16 : 8
    for (int round = 0; round < (ROWS * across + SHARERS - 1) / SHARERS; ++round) {
        const uint32 piece = round * SHARERS + own, row = piece / across,
                     byte = piece % across * SIZE;
        if (ROWS * across % SHARERS && row >= ROWS) break;
        const bool exists = row < count && first + byte < length;
        copy_piece<SIZE>(target(row, byte), exists ? source(row, first + byte) : source(0, I(0)),
                         exists ? min(length - first - byte, I(SIZE)) : 0);
    }
}

inline void load_panels(const Args &args, const TensorMap &map, const Work &work, uint32 term,
                        Turn<A_STAGES> &turn) {
    Barrier &full = activations().when_empty(turn);
    auto &panels = shared().a[turn.slot];
    turn.advance();
    if constexpr (MAPS_A) {
        if (is_elected()) {
            full.expect(sizeof(panels));
#pragma unroll
            for (int i = 0; i < A_DEPTH / Panel::terms; ++i)
                Box<A, 0>(map, args, work).copy(&panels[i], term + i * Panel::terms, full);
        }
    } else {
        constexpr int64 size = sizeof(Input);
        const char *first = args.data[A::slot] + size * offset_of<A>(args, work.corner);
        copy_rows<16, TILE_M, A_DEPTH * size, 32>(
            lane(), work.rows, term * size, args.terms * size,
            [&](uint32 row, int64 byte) {
                return first + row * size * args.strides[A::slot][0] + byte;
            },
            [&](uint32 row, uint32 byte) {
                return panels[byte / 128].piece(row, byte % 128 / 16);
            });
        full.expect_copies();
    }
    full.arrive();
}

constexpr uint32 STAGE_BYTES = DEPTH * CODE_BITS / 8;

inline void load_codes(const Args &args, const TensorMap &map, const Work &work, uint32 stage,
                       uint32 slot, Barrier &full) {
    auto &rows = shared().codes[slot];
    if constexpr (MAPS_CODES) {
        if (in_crew() >= 32 || !is_elected()) return;
        full.expect(sizeof(rows));
        Box<CODES, 1>(map, args, work).copy(rows, stage * STAGE_BYTES, full);
    } else {
        const char *first = args.data[CODES::slot] + offset_of<CODES>(args, work.corner);
        const int64 *strides = args.strides[CODES::slot];
        copy_rows<CODES::align, TILE_N, STAGE_BYTES, 32 * CREW>(
            in_crew(), work.columns, stage * STAGE_BYTES, uint32(args.terms * CODE_BITS / 8),
            [&](uint32 row, uint32 byte) {
                return first + row * strides[1] + past_gaps(byte, strides[RANK]);
            },
            [&](uint32 row, uint32 byte) { return &rows[row][place_of_code(row, byte)]; });
        if constexpr (CODES::align >= 4) full.expect_copies();
    }
}
