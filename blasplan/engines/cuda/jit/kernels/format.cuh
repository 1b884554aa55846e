// Decoding a packed format, from the constants that stand for its rows in formats.py.

enum { INTEGERS, LEVELLED, E4M3, E5M2 }; // a CODING

constexpr int UNIT_BYTES = UNIT * CODE_BITS / 8;
constexpr bool HAS_MINIMA = RECORD_SIGN != 0;

template <int P> struct Plane {
    static constexpr int bits = PLANE_BITS[P], run = PLANE_RUNS[P], start = PLANE_STARTS[P];
    static constexpr int low = P ? PLANE_BITS[0] : 0; // where its bits go in a code

    // For value `i` of a row: its byte, as if the row had no gaps, and its place in that byte.
    template <class I> static constexpr I byte(I i) {
        return i / UNIT * UNIT_BYTES + start + i % UNIT / (run * 8 / bits) * run + i % run;
    }
    template <class I> static constexpr int shift(I i) { return i / run % (8 / bits) * bits; }
};

// Where byte `i` of a row lies, if its segments are `stride` apart.
template <class I> int64 past_gaps(I i, int64 stride) {
    if constexpr (SEGMENT_BYTES == 0) return i;
    else return i / SEGMENT_BYTES * stride + i % SEGMENT_BYTES;
}

inline float value_of_code(uint32 code, const float *levels) {
    if constexpr (CODING == LEVELLED) return levels[code];
    else if constexpr (CODING == E4M3) return widen(float8_e4m3fn{uint8(code)});
    else if constexpr (CODING == E5M2) return widen(float8_e5m2{uint8(code)});
    else return __uint_as_float(__float_as_uint(WHOLE) | code ^ CODE_FLIP) - (WHOLE + CODE_BIAS);
}

// An element is `value * scale + minimum`. `bits(position, width)` reads from the record.
struct Scaling {
    float scale, minimum;
};

template <class Bits> Scaling scaling_of(int part, Bits bits) {
    const auto half = [&](int byte) { return widen(float16{uint16(bits(8 * byte, 16))}); };
    const auto integer = [&](const int *field) {
        return bits(field[0], field[1]) | (field[3] ? bits(field[2], field[3]) << field[1] : 0);
    };
    const auto real = [](uint32 whole, float bias) {
        return __uint_as_float(__float_as_uint(WHOLE) | whole) - (WHOLE + bias);
    };
    Scaling found{half(RECORD_D), HAS_MINIMA ? RECORD_SIGN * half(RECORD_M) : 0};
    if constexpr (RECORD_PARTS > 1) {
        found.scale *= real(integer(RECORD_SCALES + 4 * part) ^ RECORD_FLIP, RECORD_BIAS);
        if constexpr (HAS_MINIMA) found.minimum *= real(integer(RECORD_MINIMA + 4 * part), 0);
    }
    return found;
}

// The block that a column lies in. BLOCK_COLUMNS is 0 if a row is all one block.
template <class I> I block_of(I column) {
    if constexpr (BLOCK_COLUMNS == 0) return 0;
    else return column / BLOCK_COLUMNS;
}

