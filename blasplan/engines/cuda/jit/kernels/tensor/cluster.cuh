// How the blocks that share a tile's K see each other's sums.

// The loaders of a cluster have one tile, and count as arrived once they have left.
template <bool PUBLISHES> void sync_cluster() {
    if constexpr (PUBLISHES)
        asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    else asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// What lies at this place in the shared memory of one of the blocks.
inline float4 read_part(const float *sums, uint32 part) {
    if constexpr (!CLUSTERED) return *reinterpret_cast<const float4 *>(sums);
    float4 x;
    if constexpr (CLUSTERED)
        asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %4, %5;"
                     "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [at]; }"
                     : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
                     : "r"(in_shared(sums)), "r"(part));
    return x;
}
