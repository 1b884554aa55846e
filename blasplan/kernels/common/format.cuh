// Decoding a packed format. format.py fills these in from the tables in operands/formats.py.

#pragma once

#include "common/access.cuh"

namespace blasplan {

enum Coding { INTEGERS, LEVELS, E4M3, E5M2 }; // LEVELS are looked up in a table of 16

struct Codes {
    Coding coding;
    int bits;
    int bias, flip;    // an integer is (code ^ flip) - bias
    int unit;          // the values whose bytes are ordered among themselves
    int segment_bytes; // that are contiguous, or 0 if a whole row is
    int block_rows, block_columns; // that share a scale; 0 columns for a whole row
    int up_row; // the row of its block in which a gate's second half begins
};

// Some bits of each code. `run` neighbours lie in as many bytes, from byte `start` of a unit.
struct Plane {
    int bits, run, start;
    int low; // where its bits go in a code
};

// What stands in place of one scale in GGUF's K-quants, or has `bytes` of 0. Its float16 at byte
// `d` scales the integers of its `parts`, and `sign` times that at `m` their minima.
struct Record {
    int bytes, d, m, sign, parts, bias, flip;
};

struct Scaling { // an element is `value * scale + minimum`
    float scale, minimum;
};

// Scales and Minima hold four numbers for each part: the position and width of two fields of bits.
template <Codes C, Record R, class Levels, class Scales, class Minima, Plane... PLANE_LIST>
struct Format {
    static constexpr Codes CODES = C;
    static constexpr Record RECORD = R;
    static constexpr int PLANES = sizeof...(PLANE_LIST), UNIT_BYTES = C.unit * C.bits / 8;
    static constexpr bool HAS_MINIMA = R.sign != 0;

    template <int NUMBER> struct PlaneAt {
        static constexpr Plane ALL[] = {PLANE_LIST...};
        static constexpr int bits = ALL[NUMBER].bits, run = ALL[NUMBER].run;
        static constexpr int start = ALL[NUMBER].start, low = ALL[NUMBER].low;

        // For value `i` of a row: its byte, as if the row had no gaps, and its place in that byte.
        template <class I> static constexpr I byte(I i) {
            return i / C.unit * UNIT_BYTES + start + i % C.unit / (run * 8 / bits) * run + i % run;
        }
        template <class I> static constexpr int shift(I i) { return i / run % (8 / bits) * bits; }
    };

    static const float *levels() { return Levels::at; }

    // Where byte `i` of a row lies, if its segments are `stride` apart.
    static int64 past_gaps(auto i, int64 stride) {
        if constexpr (C.segment_bytes == 0) return i;
        else return i / C.segment_bytes * stride + i % C.segment_bytes;
    }

    template <class I> static I block_of_row(I row, int half) {
        return (row + half * C.up_row) / C.block_rows;
    }
    template <class I> static I block_of(I column) {
        if constexpr (C.block_columns == 0) return 0;
        else return column / C.block_columns;
    }

    static float as_float(uint32 integer, float bias) {
        return __uint_as_float(__float_as_uint(WHOLE) | integer) - (WHOLE + bias);
    }

    static float value_of(uint32 code, const float *levels) {
        if constexpr (C.coding == LEVELS) return levels[code];
        else if constexpr (C.coding == E4M3) return widen(float8_e4m3fn{uint8(code)});
        else if constexpr (C.coding == E5M2) return widen(float8_e5m2{uint8(code)});
        else return as_float(code ^ C.flip, C.bias);
    }

    // `bits(position, width)` reads from the record.
    static Scaling scaling_of(int part, auto bits) {
        const auto half = [&](int byte) { return widen(float16{uint16(bits(8 * byte, 16))}); };
        const auto integer = [&](const int *field) {
            return bits(field[0], field[1]) | (field[3] ? bits(field[2], field[3]) << field[1] : 0);
        };
        Scaling found{half(R.d), HAS_MINIMA ? R.sign * half(R.m) : 0};
        if constexpr (R.parts > 1) {
            found.scale *= as_float(integer(Scales::at + 4 * part) ^ R.flip, R.bias);
            if constexpr (HAS_MINIMA) found.minimum *= as_float(integer(Minima::at + 4 * part), 0);
        }
        return found;
    }
};

// A quantized operand. Any array but the codes may be absent. Under a gate each is followed, in the
// arguments, by its twin for the second half, which has the same strides.
template <class F, class C, class S, class Z, class G> struct Packed : F {
    using CodeArray = C;
    using Scale = S;
    using Zero = Z;
    using Global = G;
};

} // namespace blasplan
