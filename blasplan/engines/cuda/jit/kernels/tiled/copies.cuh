// Loaders for activations and codes: by the copy engine, or else by threads. Both leave zeros
// wherever a stage reaches past its array.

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
#pragma unroll
        for (int top = 0; top < TILE_N; top += TILE_COLUMNS)
            Box<CODES, 1>(map, args, work)
                .copy(rows[top], stage * STAGE_BYTES, weight_row(args, work, top), full);
    } else {
        const int64 *strides = args.strides[CODES::slot];
#pragma unroll 1
        for (int half = 0; half <= GATED; ++half) {
            const char *first = args.data[CODES::slot] + offset_of<CODES>(args, work.corner) +
                                half * args.columns * strides[1];
            copy_rows<CODES::align, TILE_COLUMNS, STAGE_BYTES, 32 * CREW>(
                in_crew(), work.columns, stage * STAGE_BYTES, uint32(args.terms * CODE_BITS / 8),
                [&](uint32 row, uint32 byte) {
                    return first + row * strides[1] + past_gaps(byte, strides[RANK]);
                },
                [&](uint32 row, uint32 byte) {
                    return &rows[half * TILE_COLUMNS + row][place_of_code(row, byte)];
                });
        }
        if constexpr (CODES::align >= 4) full.expect_copies();
    }
}
