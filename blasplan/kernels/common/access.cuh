// Finding a thread's elements in strided memory, and moving them to and from registers.

#pragma once

#include "common/types.cuh"

namespace blasplan {

constexpr int THREADS = 256; // in a block, unless a kernel says otherwise

struct Axis {
    int64 extent, valid;
    uint32 magic, shift; // with which to divide by the extent
};

// The first parameter of every kernel. launch.py packs it, and the launcher adds what varies.
template <int ARRAYS, int AXES, bool IS_WIDE> struct Arguments {
    static constexpr int RANK = AXES, K = AXES; // the stride of K follows those of the grid's axes
    using Index = Either<IS_WIDE, uint64, uint32>;

    double scalars[3][2]; // alpha, beta and out_scale
    char *data[ARRAYS];
    int64 strides[ARRAYS][RANK + 1]; // in elements
    Axis axes[RANK];                 // fastest first
    int64 count, columns, k;

    Index threads() const { return count; }
    Index quotient(Index n, int axis) const {
        if constexpr (IS_WIDE) return n / axes[axis].extent;
        else return (__umulhi(n, axes[axis].magic) + n) >> axes[axis].shift;
    }
};

// With the numbers of an epilogue function. The launcher writes each in the type that is read.
template <class Arguments, int COUNT> struct WithNumbers : Arguments {
    union {
        float narrow;
        double wide;
        int64 whole;
    } numbers[COUNT];

    template <class T> T number(int i) const {
        if constexpr (same<T, float>) return numbers[i].narrow;
        else if constexpr (same<T, double>) return numbers[i].wide;
        else return numbers[i].whole;
    }
};

// The type of an array that is not in memory. Each element is its own address.
struct own_address { uint8 unused; };

// How a thread's several elements of an array lie: all at one address, a stride apart, spread over
// a contiguous row, or side by side and aligned to ALIGN bytes.
enum Mode { BROADCAST, STRIDED, STRIPED, VECTOR };

// One of a kernel's arrays, whose address and strides are number SLOT of the arguments.
template <class T, int SLOT, Mode MODE, int ALIGN, bool CONJ, bool NEG> struct Array {
    using Type = T;
    static constexpr int slot = SLOT, align = ALIGN ? ALIGN : 1, bits = bits_of<T>;
    static constexpr Mode mode = MODE;
    static constexpr bool present = true, conj = CONJ, neg = NEG;

    static T *data(const auto &args) { return reinterpret_cast<T *>(args.data[SLOT]); }
    static int64 stride(const auto &args, int axis) { return args.strides[SLOT][axis]; }
};
struct Absent : Array<float, 0, BROADCAST, 0, false, false> {
    static constexpr bool present = false;
};

// Where a thread works. Along axis LANE it has index[LANE], then one more every `gap`, below `end`.
template <class Args, int LANE> struct Place {
    using Index = Args::Index;
    Index index[Args::RANK], gap, end;

    Index along_lane() const { return index[LANE]; }
    bool has(int j) const { return index[LANE] + j * gap < end; }

    // Spread the number `n` over the axes from FIRST on.
    template <int FIRST = 0> void unravel(const Args &args, Index n) {
#pragma unroll
        for (int d = FIRST; d < Args::RANK; ++d) {
            Index rest = d == Args::RANK - 1 ? 0 : args.quotient(n, d);
            index[d] = n - rest * Index(args.axes[d].extent);
            n = rest;
        }
    }

    // Thread `n` of a sweep has V neighbours of a row; or V that are STRIPED across the row, so
    // that the narrow accesses of neighbouring threads coalesce.
    template <int V, bool STRIPED> static Place of_thread(const Args &args, Index n) {
        Place at;
        at.unravel(args, n);
        at.index[LANE] *= STRIPED ? 1 : V;
        at.gap = STRIPED ? args.axes[LANE].extent : 1, at.end = args.columns;
        return at;
    }
};

// Likewise in a ragged product, for an epilogue that also runs on what no group owns.
template <class Place> struct InGroups : Place {
    bool is_unowned;
};
inline bool is_unowned(const auto &at) {
    if constexpr (requires { at.is_unowned; }) return at.is_unowned;
    return false;
}

template <class Args> Args::Index global_thread() {
    return typename Args::Index(blockIdx.x) * THREADS + threadIdx.x;
}

template <class A, int FIRST = 0, class Args, int LANE>
int64 offset_of(const Args &args, const Place<Args, LANE> &at) {
    int64 offset = 0;
#pragma unroll
    for (int d = FIRST; d < Args::RANK; ++d)
        offset += at.index[d] * (d == LANE && A::mode >= STRIPED ? 1 : A::stride(args, d));
    return offset;
}

// Conjugating and negating are their own inverses, so this serves for loads and for stores.
template <class A, class W> W flip(W x) {
    if constexpr (A::conj && is_complex<W>) x.im = -x.im;
    if constexpr (A::neg) x = -x;
    return x;
}

template <class A, class W> W value_of(typename A::Type element) {
    return flip<A>(convert<W>(widen(element)));
}
template <class A> A::Type element_of(auto value) {
    return convert<typename A::Type>(flip<A>(value));
}

template <class A, int COUNT> struct alignas(A::align) Bytes {
    uint8 bytes[(COUNT * A::bits + 7) / 8];
};
template <class T, int COUNT, int ALIGN> struct alignas(ALIGN > alignof(T) ? ALIGN : alignof(T))
Vector {
    T elements[COUNT];
};

template <class A, class W> W unpack(uint8 byte, uint32 position) {
    return value_of<A, W>({uint8(byte >> position * A::bits % 8 & ((1 << A::bits) - 1))});
}

template <class A, class W> W read(const auto &args, int64 offset) {
    if constexpr (same<typename A::Type, own_address>) return W(int64(args.data[A::slot]) + offset);
    else if constexpr (A::bits >= 8) return value_of<A, W>(A::data(args)[offset]);
    else return unpack<A, W>(args.data[A::slot][offset * A::bits >> 3], offset & 7);
}

// Read the elements at offset, offset + stride and so on. Those that `has` denies become zero.
template <class A, class W, int COUNT>
void read(W (&values)[COUNT], const auto &args, int64 offset, int64 stride, auto has) {
    if constexpr (A::mode == VECTOR) {
        stride = 1;
        if (has(COUNT - 1)) {
            const char *first =
                args.data[A::slot] + (A::bits < 8 ? offset * A::bits >> 3 : offset * (A::bits / 8));
            if constexpr (A::bits < 8) {
                auto found = *reinterpret_cast<const Bytes<A, COUNT> *>(first);
#pragma unroll
                for (int j = 0; j < COUNT; ++j)
                    values[j] = unpack<A, W>(found.bytes[j * A::bits / 8], j);
            } else {
                auto found =
                    *reinterpret_cast<const Vector<typename A::Type, COUNT, A::align> *>(first);
#pragma unroll
                for (int j = 0; j < COUNT; ++j) values[j] = value_of<A, W>(found.elements[j]);
            }
            return;
        }
    }
#pragma unroll
    for (int j = 0; j < COUNT; ++j) {
        if (!has(j)) values[j] = W(0);
        else if (A::mode == BROADCAST && j) values[j] = values[0];
        else values[j] = read<A, W>(args, offset + j * stride);
    }
}

template <class A, class W, int COUNT>
void read(W (&values)[COUNT], const auto &args, int64 offset, int64 stride) {
    read<A>(values, args, offset, stride, [](int) { return true; });
}

template <class A, class W, int V, class Args, int LANE>
void load(W (&values)[V], const Args &args, const Place<Args, LANE> &at, int64 extra = 0) {
    const int64 stride = at.gap * (A::mode == STRIPED ? 1 : A::stride(args, LANE));
    read<A>(values, args, offset_of<A>(args, at) + extra, stride, [&](int j) { return at.has(j); });
}

// The codes of a thread's elements of a type narrower than a byte, lowest bits first.
template <class A, class W, int V> uint32 pack(const W (&values)[V]) {
    uint32 codes = 0;
#pragma unroll
    for (int j = 0; j < V; ++j)
        codes |= uint32(convert<typename A::Type>(values[j]).code) << j * A::bits;
    return codes;
}

// The thread owns whole bytes.
template <class A, int V, class Args, int LANE>
void store_codes(uint32 codes, const Args &args, const Place<Args, LANE> &at) {
    char *first = args.data[A::slot] + (offset_of<A>(args, at) * A::bits >> 3);
    if (A::mode == VECTOR && at.has(V - 1)) {
        Bytes<A, V> all;
        memcpy(all.bytes, &codes, sizeof(all.bytes));
        *reinterpret_cast<Bytes<A, V> *>(first) = all;
    } else {
        codes &= at.has(0) ? (1ull << min(uint32(at.end - at.index[LANE]), V) * A::bits) - 1 : 0;
#pragma unroll
        for (int j = 0; j < V; j += 8 / A::bits)
            if (at.has(j)) first[j * A::bits / 8] = codes >> j * A::bits;
    }
}

template <class A, class W, int V, class Args, int LANE>
void store(const W (&values)[V], const Args &args, const Place<Args, LANE> &at) {
    if constexpr (A::bits < 8) {
        store_codes<A, V>(pack<A>(values), args, at);
    } else {
        Vector<typename A::Type, V, A::align> all;
#pragma unroll
        for (int j = 0; j < V; ++j) all.elements[j] = element_of<A>(values[j]);
        auto first = A::data(args) + offset_of<A>(args, at);
        if (A::mode == VECTOR && at.has(V - 1)) {
            *reinterpret_cast<decltype(all) *>(first) = all;
        } else {
            int64 stride = A::mode == VECTOR ? 1 : at.gap * A::stride(args, LANE);
#pragma unroll
            for (int j = 0; j < V; ++j)
                if (at.has(j)) first[j * stride] = all.elements[j];
        }
    }
}

// The 16 bytes that begin `skew` 16-bit elements into these 32.
inline uint4 realigned(uint4 low, uint4 high, uint32 skew) {
    uint32 x[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 6; ++i) x[i] = skew & 4 ? x[i + 2] : x[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) x[i] = skew & 2 ? x[i + 1] : x[i];
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = __funnelshift_r(x[i], x[i + 1], 16 * skew);
    return {x[0], x[1], x[2], x[3]};
}

// With programmatic dependent launch (PDL) the next kernel may start before this one ends. Not on
// Blackwell, where some of cuBLASLt's would read a scalar that this one has yet to write (CUB-10409).
inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ == 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits for the kernel ahead to end. Each calls this before it accesses what that one may.
template <bool LAUNCHES_DEPENDENTS = true> void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    if constexpr (LAUNCHES_DEPENDENTS) pdl_launch_dependents();
}

} // namespace blasplan
