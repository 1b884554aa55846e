// Arithmetic on two numbers of the inputs' type, in one register.

// A code in the low bits of this number's mantissa counts in ones.
constexpr float PAIR_CARRIER = same<Input, float16> ? 1024 : 128;

// Else the constant is an instruction's one immediate, and its other one is made anew each time.
inline uint32 in_register(uint32 constant) { return constant + blockIdx.z; }

inline uint32 fma_pair(uint32 x, uint32 y, uint32 z) {
#define FMA_OF(type) asm("fma.rn." type " %0, %1, %2, %3;" : "=r"(x) : "r"(x), "r"(y), "r"(z))
    if constexpr (same<Input, float16>) FMA_OF("f16x2");
    else FMA_OF("bf16x2");
    return x;
}
inline uint32 multiply_pair(uint32 x, uint32 y) { return fma_pair(x, y, 0x80008000); }

// A pair of one half of a pair.
template <int HALF> uint32 twice(uint32 pair) {
    asm("{ .reg .b16 h<2>; mov.b32 {h0, h1}, %1; mov.b32 %0, {h%2, h%2}; }"
        : "=r"(pair)
        : "r"(pair), "n"(HALF));
    return pair;
}

// A pair of a number that the inputs hold exactly.
constexpr uint32 constant_pair(float x) {
    if (x == 0) return 0;
    constexpr int digits = same<Input, float16> ? 10 : 7;
    int exponent = same<Input, float16> ? 15 : 127;
    float size = x < 0 ? -x : x;
    for (; size >= 2; size /= 2) ++exponent;
    for (; size < 1; size *= 2) --exponent;
    return 0x10001u * ((x < 0) << 15 | exponent << digits | int((size - 1) * (1 << digits)));
}
