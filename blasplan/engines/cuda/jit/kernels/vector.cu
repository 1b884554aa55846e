// One row times weights of 4-bit integers. Such a product is over in a few microseconds, so nothing
// is staged: a block takes 16 rows of weights, and its warps share K.
//
// Lane 4g + t loads a run of 32 terms from each of the rows g and g + 8. The tensor cores multiply
// the bare integers. Columns 2t and 2t + 1 of their second operand have the activations for the two
// halves of that run, and zeros for the others. So each lane gets its own run's sums, to scale.

constexpr int RUN_TERMS = 32, ROUND_TERMS = 4 * RUN_TERMS, BLOCK_TERMS = WARPS * ROUND_TERMS;
constexpr int TILE_COLUMNS = 16 >> GATED;
// Integers are counted in this, so that a run's sum is no larger than its activations.
constexpr float VALUE_UNIT = 512;

template <class Op> int64 entry(const Args &args, int64 row, uint32 term) {
    return row + block_of(term) * args.strides[Op::slot][RANK];
}

// Where a lane finds one of its rows.
struct Row {
    const char *codes;
    int64 scales, zeros;

    Row(const Args &args, const Place &corner, uint32 number) {
        const Index column = min(corner.index[1] + number % TILE_COLUMNS, Index(args.columns) - 1);
        const Index row = column + number / TILE_COLUMNS * Index(args.columns);
        const auto start = [&](auto op, Index at) {
            using Op = decltype(op);
            return offset_of<Op, 2>(args, corner) + at * args.strides[Op::slot][1];
        };
        codes = args.data[CODES::slot] + start(CODES(), row);
        scales = start(SCALE(), row / BLOCK_ROWS), zeros = start(ZERO(), row / BLOCK_ROWS);
    }

    const uint4 *run(const Args &args, uint32 term) const {
        const int64 byte = past_gaps(term / 2, args.strides[CODES::slot][RANK]);
        return reinterpret_cast<const uint4 *>(codes + byte);
    }

    void prefetch(const Args &args, uint32 term) const {
        const int64 scale = SCALE::bits / 8 * entry<SCALE>(args, scales, term);
        asm volatile("prefetch.global.L2 [%0];" ::"l"(run(args, term)));
        asm volatile("prefetch.global.L2 [%0];" ::"l"(args.data[SCALE::slot] + scale));
    }
};

struct Weights {
    uint4 codes;
    float scale, zero;

    void load(const Args &args, const Row &row, uint32 term) {
        codes = *row.run(args, term);
        scale = read<SCALE, float>(args, entry<SCALE>(args, row.scales, term));
        if constexpr (ZERO::present)
            zero = flip<CODES>(read<ZERO, float>(args, entry<ZERO>(args, row.zeros, term)));
    }

    // Bytes 0 and 2 of a word, or 1 and 3, have two terms of each half.
    uint32 pair(int word, int byte, int half) const {
        constexpr uint32 carrier = constant_pair(PAIR_CARRIER);
        constexpr uint32 unit = constant_pair(1 / VALUE_UNIT);
        constexpr uint32 origin = constant_pair(-(PAIR_CARRIER + CODE_BIAS) / VALUE_UNIT);
        const uint32 bits = (&codes.x)[word] >> 8 * byte + 4 * half;
        const uint32 two = fma_pair(bits & 0x000f000f | in_register(carrier), unit, origin);
        return ZERO::present ? fma_pair(pair_of(zero, zero), unit ^ 0x80008000, two) : two;
    }
};

struct Round {
    Weights rows[2];
    uint4 a[2] = {}; // half of the run, in the two lanes whose columns have it

    // Past the end of K, the first weights meet zeros. A branch would wait for each load in turn.
    void load(const Args &args, const Row (&from)[2], const Input *first, uint32 term) {
        const bool exists = term < uint32(args.terms);
        rows[0].load(args, from[0], exists * term), rows[1].load(args, from[1], exists * term);
        if (!exists || lane() / 8 != lane() % 4) return;
        const auto own = reinterpret_cast<const uint4 *>(first + term + lane() / 4 % 2 * 16);
        a[0] = own[0], a[1] = own[1];
    }

    void add_to(float (&sums)[2]) const {
        float halves[2][4] = {};
#pragma unroll
        for (int word = 0; word < 4; ++word) {
            const uint32 *x = &a[word / 2].x + word % 2 * 2;
            const uint32 even = __byte_perm(x[0], x[1], 0x5410);
            const uint32 odd = __byte_perm(x[0], x[1], 0x7632);
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                uint32 w[4];
#pragma unroll
                for (int i = 0; i < 4; ++i) w[i] = rows[i % 2].pair(word, i / 2, half);
                mma(halves[half], w, even, odd);
            }
        }
#pragma unroll
        for (int i = 0; i < 2; ++i)
            sums[i] = fmaf(halves[0][2 * i] + halves[1][2 * i + 1], rows[i].scale, sums[i]);
    }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENTS)
    blasplan_vector(const __grid_constant__ Args args) {
    __shared__ float parts[WARPS][16];
    Place at;
    unravel<0>(args, blockIdx.x, at);
    at.index[1] *= TILE_COLUMNS, at.gap = 1, at.end = args.columns;
    const Row rows[] = {{args, at, lane() / 4}, {args, at, lane() / 4 + 8}};
    const auto a = reinterpret_cast<const Input *>(args.data[A::slot]) + offset_of<A, 2>(args, at);
    const uint32 part = warp(); // a shuffle, in which every lane must take part
    const uint32 start = part * ROUND_TERMS, own = lane() % 4 * RUN_TERMS;
    // The cache may be filled while the kernel ahead still runs: what that writes goes there too.
#pragma unroll 1
    for (uint32 term = start + own; term < uint32(args.terms); term += BLOCK_TERMS)
        rows[0].prefetch(args, term), rows[1].prefetch(args, term);
    wait_for_turn();

    float sums[2] = {};
#pragma unroll 1
    for (uint32 term = start; term < uint32(args.terms); term += BLOCK_TERMS) {
        Round round;
        round.load(args, rows, a, term + own);
        round.add_to(sums);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        sums[i] += __shfl_xor_sync(~0u, sums[i], 1), sums[i] += __shfl_xor_sync(~0u, sums[i], 2);
        if (lane() % 4 == 0) parts[part][lane() / 4 + 8 * i] = sums[i];
    }
    __syncthreads();
    if (threadIdx.x >= 32) return;

    float total = 0;
#pragma unroll
    for (int i = 0; i < WARPS; ++i) total += parts[i][lane() % 16];
    Math y[] = {flip<CODES>(total * VALUE_UNIT)}, up[] = {__shfl_down_sync(~0u, y[0], 8)};
    Peak peak;
    at.index[1] += lane();
    if (lane() < TILE_COLUMNS && at.has(0)) finish_halves<GATED>(y, up, args, at, peak);
    peak.close();
}
