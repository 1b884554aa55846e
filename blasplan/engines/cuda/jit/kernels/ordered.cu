// A product by ordinary multiply-adds, each sum in the order of K. A block takes one tile at a
// time, and a thread ROWS by V of its elements.
//
// The axes are N, M, the batch, and a last one whose valid part is the rows of a gathered operand.
// RAGGED is 0, 1 or 2 for groups along N, M or K, which are then the batch; or else -1.

constexpr int TILE_M = ACROSS * ROWS, TILE_N = ACROSS * V, DEPTH = 16;
static_assert(ACROSS * ACROSS == THREADS);

// What a tile computes.
struct Work {
    Place at;  // its batch
    int64 first[3], end[3];  // along N, M and K
    bool is_unowned = false;  // by any group

    Work(const Args &args, Index tile) {
        unravel<0>(args, tile, at);
#pragma unroll
        for (int d = 0; d < 2; ++d) {
            first[d] = int64(at.index[d]) * (d ? TILE_M : TILE_N);
            end[d] = args.axes[d].valid;
        }
        first[2] = 0, end[2] = args.terms;
        if constexpr (RAGGED >= 0) {
            constexpr int AXIS = RAGGED < 0 ? 0 : RAGGED;
            Groups groups(args, args.strides[OFFSETS::slot][2], args.axes[2].valid, end[AXIS],
                          AXIS ? TILE_M : TILE_N);
            const Span span = AXIS == 2 ? groups.group(at.index[2]) : groups.tile(at.index[AXIS]);
            first[AXIS] = span.start, end[AXIS] = span.end;
            is_unowned = span.group == groups.count;
            at.index[2] = is_unowned ? 0 : span.group;
        }
    }
};

// Brings DEPTH terms of SIDE lines of an operand, which lie along AXIS, to shared memory.
template <class Op, class Indices, int AXIS, int SIDE> struct Loader {
    static constexpr int EACH = SIDE * DEPTH / THREADS;
    int64 starts[EACH];
    bool exists[EACH], along_k;

    // Neighbouring threads follow the operand's memory.
    int line(int i) const { return along_k ? number(i) / DEPTH : number(i) % SIDE; }
    int depth(int i) const { return along_k ? number(i) % DEPTH : number(i) / SIDE; }
    static int number(int i) { return i * THREADS + threadIdx.x; }

    Loader(const Args &args, const Work &work) {
        along_k = args.strides[Op::slot][AXIS] != 1;
#pragma unroll
        for (int i = 0; i < EACH; ++i) {
            int64 index = work.first[AXIS] + line(i);
            exists[i] = index < work.end[AXIS];
            if (Indices::present && exists[i]) {
                index = read<Indices, int64>(args, index * args.strides[Indices::slot][AXIS]);
                exists[i] = index >= 0 && index < args.axes[RANK - 1].valid;
            }
            starts[i] = offset_of<Op, 2>(args, work.at) +
                        (exists[i] ? index : 0) * args.strides[Op::slot][AXIS];
        }
    }

    void load(Sum (&tile)[DEPTH][SIDE + 1], const Args &args, int64 k, int64 end) const {
#pragma unroll
        for (int i = 0; i < EACH; ++i) {
            const int64 term = k + depth(i);
            Sum value = Sum(0);
            if (exists[i] && term < end)
                value = read<Op, Sum>(args, starts[i] + term * args.strides[Op::slot][RANK]);
            tile[depth(i)][line(i)] = value;
        }
    }
};

// A thread's first row and column in a tile, and the distance to its next column.
constexpr int GAP = STRIPED ? ACROSS : 1;
inline int own_row() { return threadIdx.x / ACROSS; }
inline int own_column() { return threadIdx.x % ACROSS * (STRIPED ? 1 : V); }

// Every thread of the block must call this.
inline void add_up(Sum (&sums)[ROWS][V], const Args &args, const Work &work) {
    __shared__ Sum a[DEPTH][TILE_M + 1], b[DEPTH][TILE_N + 1];
    const Loader<A, A_INDEX, 1, TILE_M> rows(args, work);
    const Loader<B, B_INDEX, 0, TILE_N> columns(args, work);
    for (int64 k = work.first[2]; k < work.end[2]; k += DEPTH) {
        rows.load(a, args, k, work.end[2]);
        columns.load(b, args, k, work.end[2]);
        __syncthreads();
#pragma unroll 4
        for (int d = 0; d < DEPTH; ++d)
#pragma unroll
            for (int i = 0; i < ROWS; ++i)
#pragma unroll
                for (int j = 0; j < V; ++j)
                    multiply_add(sums[i][j], a[d][own_row() + i * ACROSS],
                                 b[d][own_column() + j * GAP]);
        __syncthreads();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    blasplan_ordered(const __grid_constant__ Args args) {
    wait_for_turn();
    Peak peak;
    for (Index tile = blockIdx.x; tile < Index(args.count); tile += gridDim.x) {
        const Work work(args, tile);  // the same in every thread
        Sum sums[ROWS][V] = {};
        if (A::present && !work.is_unowned) add_up(sums, args, work);

        Place at = work.at;
        at.index[0] = work.first[0] + own_column();
        at.gap = GAP;
        at.end = work.end[0];
        // Each row takes the first place in turn, so the same instructions finish them all.
#pragma unroll 1
        for (int i = 0; i < ROWS; ++i) {
            const int64 row = work.first[1] + own_row() + i * ACROSS;
            if (row >= work.end[1] || !at.has(0)) break;
            at.index[1] = row;
            Math y[V];
#pragma unroll
            for (int j = 0; j < V; ++j) {
                y[j] = convert<Math>(sums[0][j]);
#pragma unroll
                for (int next = 1; next < ROWS; ++next) sums[next - 1][j] = sums[next][j];
            }
            if (work.is_unowned) clear(args, at);
            else finish(y, args, at, peak);
        }
    }
    peak.close();
}
