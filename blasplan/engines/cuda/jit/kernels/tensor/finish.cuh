// The end of V sums of a tile, which may lie in no group.

inline void finish_or_clear(Math (&y)[V], Math (&up)[V], const Args &args, const Work &work,
                            const Place &at, Peak &peak) {
    if (!work.is_unowned) return finish_halves<GATED>(y, up, args, at, peak);
    clear(args, at);
    if constexpr (GATED) store_zeros<AUX>(args, second_half(args, at));
}
