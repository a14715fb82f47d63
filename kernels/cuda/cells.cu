// Counts values in fine cells; with no grids, finds each region's key range instead.
struct __align__(16) Cell { i64 low, high; u64 weight, unused; };
struct Grid { i64 shift, base, offset; };

KERNEL count_cells(const Column* columns, i64 features, i64 rows, const bool* whole,
                   const i64* starts, const longlong2* bounds, const Grid* grids,
                   const i64* units, Cell* cells) {
  // Whole warps stay in the loop, since their lanes pool equal keys.
  FOR_EACH_ROW(row, ((rows + 31) & ~31LL)) {
    const u64 weight = row < rows && units ? units[row] : 1;
    // Blocks begin at different features, so that they do not all queue for one hot cell.
    for (int turn = 0, feature = blockIdx.x % features; turn < features;
         ++turn, feature = feature + 1 == features ? 0 : feature + 1) {
      int region = starts[feature], size = starts[feature + 1] - region;
      if (!size) continue;
      const i64 key = key_of(columns[feature], min(row, rows - 1), whole[feature]);
      for (; size > 1; size -= size >> 1)
        if (bounds[region + (size >> 1)].x <= key) region += size >> 1;
      int at = row < rows && bounds[region].x <= key && key <= bounds[region].y ? region : -1;
      if (grids && at >= 0)
        at = (key >> grids[region].shift) - grids[region].base + grids[region].offset;
      if (at >= 0) {
        const longlong2 range = __ldcg((const longlong2*)(cells + at));
        if (key < range.x) atomicMin(&cells[at].low, key);
        if (key > range.y) atomicMax(&cells[at].high, key);
      }
      if (!grids) continue;
      const unsigned same = units ? 1u << (threadIdx.x & 31) : __match_any_sync(WARP, at);
      if (at >= 0 && __ffs(same) - 1 == (threadIdx.x & 31))
        atomicAdd(&cells[at].weight, weight * __popc(same));
    }
  }
}
