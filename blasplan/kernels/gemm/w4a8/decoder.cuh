// From 4-bit integer codes to e4m3, by way of float16. The weights of a row in a k-tile are counted
// in a unit of their own, which is a sixteenth of their largest scale: so that group is exact.

#pragma once

#include "gemm/mixed_input/codes.cuh"
#include "gemm/mixed_input/scales.cuh"

namespace blasplan {

constexpr float LOW_MAGIC = MAGIC<float16>, HIGH_MAGIC = LOW_MAGIC / 16; // for a byte's two codes

template <class L> struct InFloat16 : L {
    using Input = float16;
    static constexpr float ORIGIN = L::W::CODES.bias + LOW_MAGIC;
};

// What the loaders leave in a stage: the words of each group, as for float16, and then the unit.
template <class L>
    requires same<typename L::Input, float8_e4m3fn>
struct RowScales<L> : RowScales<InFloat16<L>> {
    using Base = RowScales<InFloat16<L>>;
    using W = L::W;
    static constexpr int WORDS = Base::WORDS, COUNT = L::GROUPS * WORDS;

    void store(char *target, float global) const {
        Scaling groups[L::GROUPS];
        float largest = 0;
#pragma unroll
        for (int group = 0; group < L::GROUPS; ++group) {
            auto &[scale, offset] = groups[group] = Base::scaling(group);
            scale = flip<typename W::CodeArray>(scale);
            if constexpr (W::Zero::present)
                offset = flip<typename W::CodeArray>(Base::zeros.number(group));
            largest = fmaxf(largest, fabsf(scale));
            // e4m3 reaches to 28 scales, and no weight is over 7.5 from that of the middle code.
            constexpr float middle = 7.5f - W::CODES.bias;
            const float centre = W::Zero::present ? (middle - offset) * scale
                                                  : fmaf(middle, scale, offset);
            if constexpr (WORDS > 1) largest = fmaxf(largest, fabsf(centre) * 0.05f);
        }
        constexpr float CUT = WORDS == 1 ? 1.0056f : 1; // makes up for the decoder's truncation
        const float unit = fmaxf(largest / 16, LEAST_NORMAL), inverse = __fdividef(CUT, unit);
        Vector<uint32, COUNT / 4 * 4 + 4, 16> words{};
#pragma unroll
        for (int group = 0; group < L::GROUPS; ++group) {
            const float scale = groups[group].scale * inverse, offset = groups[group].minimum;
            uint32 *own = words.elements + group * WORDS;
            if constexpr (WORDS == 1) *own = Pair<float16>::of(scale, scale);
            else Base::with_offset(own, scale, W::Zero::present ? offset : offset * inverse);
        }
        words.elements[COUNT] = word_of(unit * global);
        *reinterpret_cast<decltype(words) *>(target) = words;
    }
};

using Fragments = uint32[4][4]; // for 128 of K

// A lane's two rows. Lane t of a quad has the 64 of a k-tile from 64t on, and half of them at a
// time: so each load is 16 bytes that share a scale, and the lanes find them in different banks.
template <class L> struct NibbleDecoder {
    using Two = Pair<float16>;
    static constexpr int WORDS = L::C.group_words, SECOND = CodeRow<L>::SECOND;
    static constexpr int CODE_PITCH = L::C.code_pitch, SCALE_PITCH = L::C.scale_pitch;
    using Codes = Vector<uint32, 4, 16>;
    using Words = Vector<uint32, WORDS, 4 * WORDS>;

    const uint32 row = threadIdx.x / 32 * (16 / L::HALVES) + lane() / 4;
    const uint32 first_code =
        kept(in_shared(L::storage().codes[0][row]) + L::place_of_code(row, 32 * in_quad()));
    const uint32 first_scale = kept(in_shared(L::storage().scales[row]));
    const uint32 own_scale = kept(first_scale + 64 * in_quad() / L::C.group_k * sizeof(Words));
    const uint32 magics[2] = {kept(constant_pair<float16>(LOW_MAGIC)),
                              kept(constant_pair<float16>(HIGH_MAGIC))};
    Codes codes[2];
    Words words[2];

    float unit(uint32 stage, int which) const {
        return read_shared<float>(first_scale + stage * L::TILE_N * SCALE_PITCH,
                                  which * SECOND * SCALE_PITCH + L::GROUPS * sizeof(Words));
    }

    void fetch(uint32 stage, int half) {
        const uint32 code = (first_code ^ 16 * half) + stage * L::TILE_N * CODE_PITCH;
        const uint32 scale = own_scale + stage * L::TILE_N * SCALE_PITCH;
#pragma unroll
        for (int which = 0; which < 2; ++which) {
            const int group = 32 * half / L::C.group_k;
            codes[which] = read_shared<Codes>(code, which * SECOND * CODE_PITCH);
            words[which] =
                read_shared<Words>(scale, which * SECOND * SCALE_PITCH + group * sizeof(Words));
        }
    }

    // The low or the HIGH codes of a word's bytes 0 and 2.
    template <bool HIGH> uint32 pair(uint32 word, Words group) const {
        constexpr float magic = HIGH ? HIGH_MAGIC : LOW_MAGIC;
        constexpr uint32 one = constant_pair<float16>(1);
        asm("lop3.b32 %0, %0, %1, %2, 0xea;" // mask them, and set the exponent
            : "+r"(word)
            : "n"(0xf000f << 4 * HIGH), "r"(magics[HIGH]));
        const uint32 scale = group.elements[0], last = group.elements[WORDS - 1];
        if constexpr (WORDS == 1) {
            constexpr uint32 origin = constant_pair<float16>(-magic - L::W::CODES.bias);
            // The smaller origin times 7 bits of a scale is exact, which saves an instruction.
            const uint32 cut = scale & 0xfff0fff0;
            if constexpr (HIGH) return Two::fma(word, cut, Two::multiply(origin, cut));
            else return Two::multiply(Two::fma(word, one, origin), cut);
        } else {
            constexpr uint32 apart = constant_pair<float16>(LOW_MAGIC - magic);
            const uint32 origin = HIGH ? Two::fma(last, one, apart) : last;
            return Two::fma(Two::fma(word, one, origin), twice<0>(scale), twice<1>(scale));
        }
    }

    // Those of its bytes 0, 2, 1 and 3.
    template <bool HIGH> uint32 four(int which, int step) const {
        uint32 word = codes[which].elements[step];
        asm volatile("{ .reg .b16 x, y; cvt.rn.satfinite.e4m3x2.f16x2 x, %1;"
            "cvt.rn.satfinite.e4m3x2.f16x2 y, %2; mov.b32 %0, {x, y}; }"
            : "=r"(word)
            : "r"(pair<HIGH>(word, words[which])), "r"(pair<HIGH>(word >> 8, words[which])));
        return word;
    }

    void decode(Fragments &fragments) const {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int step = i / 2, which = i % 2;
            fragments[step][which] = four<false>(which, step);
            fragments[step][2 + which] = four<true>(which, step);
        }
    }
};

} // namespace blasplan
