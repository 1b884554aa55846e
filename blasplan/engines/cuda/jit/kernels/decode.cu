// Packed values as plain numbers. Each thread takes V neighbours of a row.

constexpr int ROW = 1 - LANE;

// The bytes that hold one plane of the thread's codes, lowest first.
template <class P> uint64 bytes_of(const Args &args, const Place &at, const char *row) {
    constexpr int count = P::run == 1 ? P::bits : V, limits = count | (UNIT > V ? UNIT_BYTES : 0);
    constexpr int piece = (limits | CODES::align) & -(limits | CODES::align);
    const Index first = P::byte(at.index[LANE]);
    const auto place = [&](int i) {
        return row + past_gaps(first + i, args.strides[CODES::slot][LANE]);
    };
    uint64 bytes = 0;
    if (UNIT > V || at.has(V - 1)) {
#pragma unroll
        for (int i = 0; i < count; i += piece)
            bytes |= uint64(*reinterpret_cast<const Unsigned<piece> *>(place(i))) << 8 * i;
    } else {
        for (int i = 0; at.has(i * 8 / P::bits); ++i) bytes |= uint64(uint8(*place(i))) << 8 * i;
    }
    return bytes;
}

template <class Op> int64 entry_of(const Args &args, const Place &at, Index column) {
    return offset_of<Op, 2>(args, at) + at.index[ROW] / BLOCK_ROWS * args.strides[Op::slot][ROW] +
           block_of(column) * args.strides[Op::slot][LANE];
}

inline void scale(Math (&y)[V], const Args &args, const Place &at) {
    const Index column = at.index[LANE];
    if constexpr (RECORD_BYTES) {
        auto record = reinterpret_cast<const uint8 *>(args.data[SCALE::slot]) +
                      entry_of<SCALE>(args, at, column);
        const int part = column % BLOCK_COLUMNS / (BLOCK_COLUMNS / RECORD_PARTS);
        const Scaling by = scaling_of(part, [&](int position, int width) -> uint32 {
            const uint8 *byte = record + position / 8;
            return width == 16 ? byte[0] | byte[1] << 8 : *byte >> position % 8 & (1 << width) - 1;
        });
#pragma unroll
        for (int j = 0; j < V; ++j)
            y[j] = HAS_MINIMA ? y[j] * by.scale + by.minimum : y[j] * by.scale;
    } else {
        Math zero = 0, factor;
#pragma unroll
        for (int j = 0; j < V; ++j) {
            if (j == 0 || (BLOCK_COLUMNS % V && at.has(j))) {
                factor = read<SCALE, Math>(args, entry_of<SCALE>(args, at, column + j));
                if (ZERO::present)
                    zero = read<ZERO, Math>(args, entry_of<ZERO>(args, at, column + j));
            }
            y[j] = (y[j] - zero) * factor;
            if constexpr (GLOBAL::present) y[j] *= read<GLOBAL, Math>(args, 0);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    blasplan_decode(const __grid_constant__ Args args) {
    wait_for_turn();
    const Index thread = Index(blockIdx.x) * THREADS + threadIdx.x;
    if (thread >= Index(args.count)) return;
    Place at;
    unravel<0>(args, thread, at);
    at.index[LANE] *= V, at.gap = 1, at.end = args.columns;

    const char *row = args.data[CODES::slot] + offset_of<CODES, 2>(args, at) +
                      at.index[ROW] * args.strides[CODES::slot][ROW];
    uint32 codes[V] = {};
    unrolled<PLANES>([&](auto p) {
        using P = Plane<p>;
        const uint64 bytes =
            bytes_of<P>(args, at, row) >> (P::run > 1 ? P::shift(at.index[LANE]) : 0);
#pragma unroll
        for (int j = 0; j < V; ++j)
            codes[j] |= (uint32(bytes >> j * (P::run > 1 ? 8 : P::bits)) & (1 << P::bits) - 1)
                        << P::low;
    });
    Math y[V];
#pragma unroll
    for (int j = 0; j < V; ++j) y[j] = flip<CODES>(value_of_code(codes[j], LEVELS));
    scale(y, args, at);
    if constexpr (LIMIT > 0) {
#pragma unroll
        for (int j = 0; j < V; ++j) y[j] = clamp<Math>(y[j], -LIMIT, LIMIT);
    }
    store<OUT>(y, args, at);
}
