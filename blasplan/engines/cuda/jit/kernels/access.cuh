// Finding a thread's elements in strided memory, and moving them to and from registers.

using Index = Either<WIDE, uint64, uint32>;

struct Axis {
    int64 extent, valid;
    uint32 magic, shift;
};

// The one parameter of every kernel. source.py packs it, and the launcher adds what varies.
struct Args {
    double scalars[3][2];  // alpha, beta and out_scale
    char *data[OPERANDS];
    int64 strides[OPERANDS][RANK + 1];  // in elements
    Axis axes[RANK];  // fastest first
    int64 count, columns, terms;
};

// Where a thread works. Along axis LANE it has index[LANE], then one more every `gap`, below `end`.
struct Place {
    Index index[RANK], gap, end;
    bool has(int j) const { return index[LANE] + j * gap < end; }
};

inline Index quotient(Index n, const Axis &axis) {
    if constexpr (WIDE) return n / axis.extent;
    else return (__umulhi(n, axis.magic) + n) >> axis.shift;
}

// Spread the number `n` over the axes from FIRST on.
template <int FIRST> void unravel(const Args &args, Index n, Place &at) {
#pragma unroll
    for (int d = FIRST; d < RANK; ++d) {
        Index rest = d == RANK - 1 ? 0 : quotient(n, args.axes[d]);
        at.index[d] = n - rest * Index(args.axes[d].extent);
        n = rest;
    }
}

template <class Op, int FIRST = 0> int64 offset_of(const Args &args, const Place &at) {
    int64 offset = 0;
#pragma unroll
    for (int d = FIRST; d < RANK; ++d)
        offset += at.index[d] * (d == LANE && Op::mode == RUN ? 1 : args.strides[Op::slot][d]);
    return offset;
}

// Conjugating and negating are their own inverses, so this serves for loads and for stores.
template <class Op, class W> W flip(W x) {
    if constexpr (Op::conj && is_complex<W>) x.im = -x.im;
    if constexpr (Op::neg) x = -x;
    return x;
}

template <class Op, int COUNT> struct alignas(Op::align) Bytes {
    uint8 bytes[(COUNT * Op::bits + 7) / 8];
};
template <class Op, int COUNT>
struct alignas(Op::align > alignof(typename Op::Type) ? Op::align : alignof(typename Op::Type))
    Run {
    typename Op::Type elements[COUNT];
};

template <class Op, class W> W value_of(typename Op::Type element) {
    return flip<Op>(convert<W>(widen(element)));
}

template <class Op, class W> W unpack(uint8 byte, uint32 position) {
    return value_of<Op, W>({uint8(byte >> position * Op::bits % 8 & ((1 << Op::bits) - 1))});
}

template <class Op, class W> W read(const Args &args, int64 offset) {
    const char *data = args.data[Op::slot];
    if constexpr (Op::bits < 8) return unpack<Op, W>(data[offset * Op::bits >> 3], offset & 7);
    else return value_of<Op, W>(reinterpret_cast<const typename Op::Type *>(data)[offset]);
}

// Read the elements at offset, offset + stride and so on. Those that `has` denies become zero.
template <class Op, class W, int COUNT, class Has>
void gather(W (&values)[COUNT], const Args &args, int64 offset, int64 stride, Has has) {
    if constexpr (Op::mode == RUN) {
        stride = 1;
        if (has(COUNT - 1)) {
            const char *first = args.data[Op::slot] +
                                (Op::bits < 8 ? offset * Op::bits >> 3 : offset * (Op::bits / 8));
            if constexpr (Op::bits < 8) {
                auto run = *reinterpret_cast<const Bytes<Op, COUNT> *>(first);
#pragma unroll
                for (int j = 0; j < COUNT; ++j)
                    values[j] = unpack<Op, W>(run.bytes[j * Op::bits / 8], j);
            } else {
                auto run = *reinterpret_cast<const Run<Op, COUNT> *>(first);
#pragma unroll
                for (int j = 0; j < COUNT; ++j) values[j] = value_of<Op, W>(run.elements[j]);
            }
            return;
        }
    }
#pragma unroll
    for (int j = 0; j < COUNT; ++j) {
        if (!has(j)) values[j] = W(0);
        else values[j] = Op::mode == SAME && j ? values[0] : read<Op, W>(args, offset + j * stride);
    }
}

template <class Op, class W>
void load(W (&values)[V], const Args &args, const Place &at, int64 extra = 0) {
    int64 stride = at.gap * args.strides[Op::slot][LANE];
    gather<Op>(values, args, offset_of<Op>(args, at) + extra, stride,
               [&](int j) { return at.has(j); });
}

// Multiply the terms from k on, in each of a thread's rows, by those of its matrix's weight.
template <class Op, class W, int HEIGHT, int COUNT>
void weigh(W (&rows)[HEIGHT][COUNT], const Args &args, const Place &at, int k) {
    if constexpr (Op::present) {
        const int64 start = offset_of<Op, 2>(args, at), stride = args.strides[Op::slot][RANK];
#pragma unroll
        for (int d = 0; d < COUNT; ++d) {
            const W weight = read<Op, W>(args, start + (k + d) * stride);
#pragma unroll
            for (int i = 0; i < HEIGHT; ++i) rows[i][d] = rows[i][d] * weight;
        }
    }
}

// The codes of a thread's elements of a type narrower than a byte, lowest bits first.
template <class Op, class W> uint32 pack(const W (&values)[V]) {
    uint32 codes = 0;
#pragma unroll
    for (int j = 0; j < V; ++j)
        codes |= uint32(convert<typename Op::Type>(values[j]).code) << j * Op::bits;
    return codes;
}

// The thread owns whole bytes. Those of a mask that is one column wide are its rows.
template <class Op> void store_codes(uint32 codes, const Args &args, const Place &at) {
    char *first = args.data[Op::slot] + (offset_of<Op>(args, at) * Op::bits >> 3);
    if (Op::mode == RUN && at.has(V - 1)) {
        Bytes<Op, V> run;
        memcpy(run.bytes, &codes, sizeof(run.bytes));
        *reinterpret_cast<Bytes<Op, V> *>(first) = run;
    } else if constexpr (Op::mode == RUN) {
        codes &= at.has(0) ? (1u << (at.end - at.index[LANE]) * Op::bits) - 1 : 0;
#pragma unroll
        for (int j = 0; j < V; j += 8 / Op::bits)
            if (at.has(j)) first[j * Op::bits / 8] = codes >> j * Op::bits;
    } else {
#pragma unroll
        for (int j = 0; j < V; ++j)
            if (at.has(j)) first[j * at.gap * args.strides[Op::slot][LANE] / 8] = codes >> j & 1;
    }
}

template <class Op, class W> void store(const W (&values)[V], const Args &args, const Place &at) {
    if constexpr (Op::bits < 8) {
        store_codes<Op>(pack<Op>(values), args, at);
    } else {
        Run<Op, V> run;
#pragma unroll
        for (int j = 0; j < V; ++j)
            run.elements[j] = convert<typename Op::Type>(flip<Op>(values[j]));
        auto first =
            reinterpret_cast<typename Op::Type *>(args.data[Op::slot]) + offset_of<Op>(args, at);
        if (Op::mode == RUN && at.has(V - 1)) {
            *reinterpret_cast<Run<Op, V> *>(first) = run;
        } else {
            int64 stride = Op::mode == RUN ? 1 : at.gap * args.strides[Op::slot][LANE];
#pragma unroll
            for (int j = 0; j < V; ++j)
                if (at.has(j)) first[j * stride] = run.elements[j];
        }
    }
}

// Saturate, but keep NaN.
template <class W> W clamp(W x, W low, W high) {
#if __CUDA_ARCH__ >= 800
    if constexpr (same<W, float>) {
        asm("max.NaN.f32 %0, %0, %1; min.NaN.f32 %0, %0, %2;" : "+f"(x) : "f"(low), "f"(high));
        return x;
    }
#endif
    return x < low ? low : x > high ? high : x;
}

// Hopper may start a kernel before the one ahead of it ends. Each calls this before any access.
template <bool LETS_NEXT_START = true> void wait_for_turn() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    // The next may then start too. Not on Blackwell, where some of cuBLASLt's kernels would read
    // a scalar that this one has yet to write (CUB-10409).
#if __CUDA_ARCH__ == 900
    if constexpr (LETS_NEXT_START) asm volatile("griddepcontrol.launch_dependents;");
#endif
}
