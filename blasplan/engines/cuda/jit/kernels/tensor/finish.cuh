// The end of V sums of a tile. Under a gate, `up` has those of the second half.

inline void finish_or_clear(Math (&y)[V], Math (&up)[V], const Args &args, const Work &work,
                            const Place &at, Peak &peak) {
    Place second = at;
    second.index[1] += args.columns, second.end += LANE * args.columns;
    if (work.is_unowned) {
        clear(args, at);
        if constexpr (GATED) store_zeros<AUX>(args, second);
    } else if constexpr (GATED) {
        finish(y, up, args, at, second, peak);
    } else {
        finish(y, args, at, peak);
    }
}
