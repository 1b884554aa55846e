// Adding the parts of K in a fixed order. The sums meet in the stages, which are done with by then,
// and each block of the cluster finishes the rows of some warps.

using Partial = float4[TILE_N / 8][32];
static_assert(!CLUSTERED || sizeof(Partial[WARPS]) <= sizeof(Shared::stages));

// Gives whether this warp is to finish its rows. The block must outlast the others' reading.
inline bool add_parts(Sums &sums, uint32 warp) {
    Partial &own = reinterpret_cast<Partial *>(shared().stages)[warp];
    sync_consumers();
#pragma unroll
    for (int j = 0; j < TILE_N / 8; ++j) memcpy(&own[j][lane()], &sums[4 * j], sizeof(float4));
    sync_cluster<true>();
    if (warp % PARTS != own_part()) return false;
#pragma unroll 1
    for (uint32 part = 0; part < PARTS; ++part) {
#pragma unroll
        for (int j = 0; j < TILE_N / 8; ++j) {
            const float4 x = read_part(&own[j][lane()].x, part);
            const float four[] = {x.x, x.y, x.z, x.w};
#pragma unroll
            for (int i = 0; i < 4; ++i)
                sums[4 * j + i] = part ? sums[4 * j + i] + four[i] : four[i];
        }
    }
    return true;
}
