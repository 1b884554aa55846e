// What happens to a value on its way out: `Formula` in formula.py.

enum { RELU, GELU, GELU_ERF, SILU };

inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
inline double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// The normal distribution. With t = 1 / (1 + |x| / 2.5), the logarithm of its tail over t is
// -x^2 / 2 plus a smooth function of t, to which this polynomial was fitted. It is within 2e-7, in
// a third of erfc's instructions, which would take longer than the memory does.
inline float normal_cdf(float x) {
    constexpr float terms[] = {0.191789046f,  -0.981622875f, 1.96060658f,  -1.76478779f, 0.551097155f,
                               -0.185098484f, 0.373003125f,  0.996978998f, -1.83511281f};
    const float t = __fdividef(1, fmaf(fabsf(x), 0.4f, 1));
    float sum = terms[0];
#pragma unroll
    for (int i = 1; i < 9; ++i) sum = fmaf(sum, t, terms[i]);
    const float tail = t * __expf(fmaf(x, x / -2, sum));
    return x < 0 ? tail : 1 - tail;
}
inline double normal_cdf(double x) { return erfc(x * -0.7071067811865476) / 2; }

// Each smooth activation is x * gate(x). This also gives the gate's slope.
template <class W> W gate(W x, W &slope) {
    if constexpr (ACTIVATION == GELU_ERF) {
        slope = exp(x * x / -2) * W(0.3989422804014327);
        return normal_cdf(x);
    } else {
        constexpr W scale = ACTIVATION == GELU ? 1.5957691216057308 : 1;
        constexpr W cubic = scale * W(0.044715);
        W g = sigmoid(ACTIVATION == GELU ? x * (scale + cubic * x * x) : x);
        // Where the square overflows, the gate has long been flat.
        W steepness = ACTIVATION == GELU ? fmin(scale + 3 * cubic * x * x, W(MOST_FINITE)) : 1;
        slope = g * (1 - g) * steepness;
        return g;
    }
}

template <bool SAVES = true, class W> void activate(W (&y)[V], const Args &args, const Place &at) {
    W saved[V];
    if constexpr (GRADIENT) load<AUX>(saved, args, at);
    else if constexpr (SAVES && AUX::present) store<AUX>(y, args, at);
#pragma unroll
    for (int j = 0; j < V; ++j) {
        if constexpr (ACTIVATION == RELU) {
            y[j] = (GRADIENT ? saved[j] == 0 : y[j] < 0) ? W(0) : y[j];
        } else {
            W x = GRADIENT ? saved[j] : y[j], slope, g = gate(x, slope);
            y[j] *= GRADIENT ? g + x * slope : g;
        }
    }
}

// The largest magnitude so far. Magnitudes order as their bits do, with NaN above the rest, so an
// integer atomic gives the same answer in any order.
struct Peak {
    using Real = AMAX::Type;
    Word<Real> *address = nullptr, bits = 0;

    void publish() {
        if (address && bits > *address) atomicMax(address, bits);
    }

    template <class W> void add(const W (&y)[V], const Args &args, const Place &at) {
        auto here =
            reinterpret_cast<Word<Real> *>(args.data[AMAX::slot]) + offset_of<AMAX>(args, at);
        if (here != address) publish(), address = here, bits = 0;
#pragma unroll
        for (int j = 0; j < V; ++j) {
            Word<Real> size = word_of(convert<Real>(y[j])) & ~Word<Real>(0) >> 1;
            if (at.has(j) && !(FINITE_AMAX && size == INFINITE<Real>)) bits = max(bits, size);
        }
    }

    // Every thread of the warp must call this.
    void close() {
        if constexpr (AMAX::present) {
            if (__all_sync(~0u, uint64(address) == __shfl_sync(~0u, uint64(address), 0))) {
                for (int step = 16; step; step /= 2)
                    bits = max(bits, __shfl_xor_sync(~0u, bits, step));
                if (threadIdx.x % 32) return;
            }
            publish();
        }
    }
};

template <class W> W host_scalar(const Args &args, int which) {
    return convert<W>(complex128(args.scalars[which][0], args.scalars[which][1]));
}

// Multiplying by a complex 1 would turn an infinite part into NaN.
template <class W> bool is_complex_one(W factor) { return is_complex<W> && factor == W(1); }

template <class W> void multiply(W (&y)[V], W factor) {
    if (is_complex_one(factor)) return;
#pragma unroll
    for (int j = 0; j < V; ++j) y[j] = y[j] * factor;
}

template <class Op, class W> void multiply_by(W (&y)[V], const Args &args, const Place &at) {
    if constexpr (Op::present) {
        W factors[V];
        load<Op>(factors, args, at);
#pragma unroll
        for (int j = 0; j < V; ++j) y[j] = is_complex_one(factors[j]) ? y[j] : y[j] * factors[j];
    }
}

template <class Op, class W> void add(W (&y)[V], W weight, const Args &args, const Place &at) {
    W terms[V];
    load<Op>(terms, args, at);
    multiply(terms, weight);
#pragma unroll
    for (int j = 0; j < V; ++j) y[j] = y[j] + terms[j];
}

constexpr int SCALES = A_SCALE::present + A_GLOBAL::present + B_SCALE::present + B_GLOBAL::present;
constexpr int FACTORS = SCALES + ALPHA::present + (FACTOR >= 0);
// A first scale of so narrow a type takes no value out of range.
constexpr bool NARROW = same<A_SCALE::Type, float16> || same<A_SCALE::Type, float8_e4m3fn>;
constexpr bool NEEDS_CARE = same<Math, float> && SCALES && FACTORS - NARROW > 1;

// The rest of this section keeps one factor from taking a value out of float32's range, where the
// next would have brought it back. What has scales is a sum of 8-bit products, between 2^-32 and
// 2^63, so the factors alone tell where that may happen.
template <class Visit> void each_factor(Visit visit) {
    if constexpr (A_SCALE::present) visit(A_SCALE());
    if constexpr (A_GLOBAL::present) visit(A_GLOBAL());
    if constexpr (B_SCALE::present) visit(B_SCALE());
    if constexpr (B_GLOBAL::present) visit(B_GLOBAL());
    if constexpr (ALPHA::present) visit(ALPHA());
}

template <class Op> float factor_at(const Args &args, const Place &at, int j) {
    const int64 step = Op::mode != SAME && at.has(j) ? j * at.gap : 0;
    return read<Op, float>(args, offset_of<Op>(args, at) + step * args.strides[Op::slot][LANE]);
}

// The host's factor comes first. The last brings nothing back, so it need not be looked at.
inline bool stays_in_range(const Args &args, const Place &at, float host) {
    const auto is_safe = [](float size) { return size >= 0x1p-94f && size <= 0x1p64f; };
    bool stays = is_safe(fabsf(host));
#pragma unroll
    for (int j = 0; j < V; ++j) {
        float size = fabsf(host);
        int left = SCALES + ALPHA::present;
        each_factor([&](auto op) {
            if (--left) stays &= is_safe(size *= fabsf(factor_at<decltype(op)>(args, at, j)));
        });
    }
    return stays;
}

// Multiply y * factor by `next`. The factor takes it if it stays a normal number, and else y takes
// the larger of the two.
inline void fold(float &y, float &factor, float next) {
    const float both = factor * next;
    const bool fits = fabsf(both) >= LEAST_NORMAL && fabsf(both) <= MOST_FINITE;
    const bool rises = fabsf(next) > fabsf(factor);
    y *= fits ? 1 : rises ? next : factor;
    factor = fits ? both : rises ? factor : next;
}

// This is rare, so it rotates the elements through one place to need few registers.
inline void scale_with_care(float (&y)[V], const Args &args, const Place &at, float host) {
#pragma unroll 1
    for (int j = 0; j < V; ++j) {
        float x = y[0], factor = host;
        each_factor([&](auto op) { fold(x, factor, factor_at<decltype(op)>(args, at, j)); });
#pragma unroll
        for (int i = 1; i < V; ++i) y[i - 1] = y[i];
        y[V - 1] = x * factor;
    }
}

template <class W> void apply_factors(W (&y)[V], const Args &args, const Place &at) {
    const W host = FACTOR >= 0 ? host_scalar<W>(args, max(FACTOR, 0)) : W(1);
    if constexpr (NEEDS_CARE)
        if (!stays_in_range(args, at, host)) return scale_with_care(y, args, at, host);
    if constexpr (FACTOR >= 0 && NEEDS_CARE) multiply(y, host);
    each_factor([&](auto op) { multiply_by<decltype(op)>(y, args, at); });
    if constexpr (FACTOR >= 0 && !NEEDS_CARE) multiply(y, host);
}

// What comes before the activation.
template <class W> void complete(W (&y)[V], const Args &args, const Place &at) {
    apply_factors(y, args, at);
    if constexpr (C::present) {
        W beta = BETA::present ? read<BETA, W>(args, 0) : host_scalar<W>(args, 1);
        if (!(beta == W(0))) add<C>(y, beta, args, at);
    }
    if constexpr (BIAS::present) add<BIAS>(y, W(1), args, at);
}

// What comes after it, and after the gate.
template <bool STORES = true, class W>
void deliver(W (&y)[V], const Args &args, const Place &at, Peak &peak) {
    if constexpr (AMAX::present) peak.add(y, args, at);
    multiply_by<OUT_SCALE>(y, args, at);
    if constexpr (HOST_OUT_SCALE) multiply(y, host_scalar<W>(args, 2));
    if constexpr (LIMIT > 0 && !is_complex<W>) {
#pragma unroll
        for (int j = 0; j < V; ++j) y[j] = clamp<W>(y[j], -LIMIT, LIMIT);
    }
    if constexpr (STORES && OUT::present) store<OUT>(y, args, at);
}

template <bool STORES = true, class W>
void finish(W (&y)[V], const Args &args, const Place &at, Peak &peak) {
    complete(y, args, at);
    if constexpr (ACTIVATION >= 0) activate(y, args, at);
    multiply_by<UP>(y, args, at);
    deliver<STORES>(y, args, at, peak);
}

// Under a gate, with the sums of the second half and their place.
template <class W>
void finish(W (&y)[V], W (&up)[V], const Args &args, const Place &at, const Place &second, Peak &peak) {
    complete(y, args, at), complete(up, args, second);
    activate(y, args, at);
    if constexpr (AUX::present) store<AUX>(up, args, second);
#pragma unroll
    for (int j = 0; j < V; ++j) y[j] *= up[j];
    deliver(y, args, at, peak);
}

inline Place second_half(const Args &args, Place at) {
    at.index[1] += args.columns, at.end += LANE * args.columns;
    return at;
}

// Without a gate, `up` is not read.
template <bool IS_GATED, class W>
void finish_halves(W (&y)[V], W (&up)[V], const Args &args, const Place &at, Peak &peak) {
    if constexpr (IS_GATED) finish(y, up, args, at, second_half(args, at), peak);
    else finish(y, args, at, peak);
}

// For what lies in no group of a ragged product.
template <class Op> void store_zeros(const Args &args, const Place &at) {
    Math zeros[V];
#pragma unroll
    for (int j = 0; j < V; ++j) zeros[j] = Math(Op::bits == 1 ? -1 : 0);  // 0 sets a mask's bit
    if constexpr (Op::present) store<Op>(zeros, args, at);
}
inline void clear(const Args &args, const Place &at) {
    store_zeros<OUT>(args, at);
    if constexpr (!GRADIENT) store_zeros<AUX>(args, at);
}
