// Reducing the columns of a chunk. A warp's 16 rows are one part, which it writes at once.

#pragma once

#include "gemm/chunk.cuh"

namespace blasplan {

using AlongColumns = Pattern<2, 8, 8>;

template <class T> void swap_if(bool does, T &x, T &y) {
    uint32 words[2][sizeof(T) / 4];
    memcpy(words[0], &x, sizeof(T)), memcpy(words[1], &y, sizeof(T));
#pragma unroll
    for (int i = 0; i < sizeof(T) / 4; ++i) {
        const uint32 first = words[0][i], second = words[1][i];
        words[0][i] = does ? second : first, words[1][i] = does ? first : second;
    }
    memcpy(&x, words[0], sizeof(T)), memcpy(&y, words[1], sizeof(T));
}

// Lanes trade halves of their columns, until each has one column of all the rows.
template <class L, class Math, class Chunk>
void reduce_columns(L &lines, const Math (&y)[16], const Chunk &chunk) {
    const auto &args = chunk.args;
    const uint32 group = lane() / 4;
    const auto line_at = [&](int j) {
        auto at = chunk.corner;
        at.index[L::AXIS] += chunk.top - group, at.gap = 16;
        return at.index[1 - L::AXIS] += chunk.left + chunk.column(j), at;
    };
    Math x[16];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
        lines.start(j, args, line_at(j), chunk.has_column(j));
        x[2 * j] = y[j], x[2 * j + 1] = y[8 + j];
    }
    const auto rows_of = [&]<class A>(A) {
        return [&](auto &row, int i) {
            read_row<A>(row, args, chunk.template start_of<A>(i), chunk.has_row(i));
        };
    };
    lines.add(x, group, [&](int, int i) { return chunk.has_row(i); }, rows_of);
#pragma unroll
    for (auto &state : lines.states) state.template settle<AlongColumns>();
#pragma unroll
    for (int step = 4; step; step /= 2)
#pragma unroll
        for (int j = 0; j < step; ++j) {
            auto &kept = lines.states[j], &sent = lines.states[j + step];
            swap_if(group & step, kept, sent);
            kept.merge(sent, [&](auto field) { return shuffled(field, 4 * step); });
        }
    if (chunk.has_column(group)) L::write(*lines.states, args, line_at(group), 0);
}

} // namespace blasplan
