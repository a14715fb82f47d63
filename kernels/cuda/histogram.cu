// A block tallies one slab of WIDTH features for one pair, or for the root if not LISTED.
// With PICKED, each of the features names its column, and a lane loads its codes singly.
// With TIGHT, the cells take all the shared memory that the card gives a block.
// VARIANTS WIDTH=8,16,32 LISTED=0,1 PICKED=0,1 CONSTANT=0,1 TIGHT=0,1
constexpr int CHUNK = PICKED ? 4 : WIDTH < 16 ? WIDTH : 16;
#include "tally.cuh"
constexpr int LEAST_ROWS = 1024;  // that are worth another block's flush

struct Share { int pair, start, count, turn, turns; };

// Each pair gets one block, and its part of the others. Its blocks take turns along its list, so
// that all blocks sweep the page together, and rows that share a sector are fetched once.
INLINE Share find_share(const Segment* segments, int pairs, int rows, unsigned* unused_cells) {
  Share share = {0, 0, rows, (int)blockIdx.y, (int)gridDim.y};
  if (LISTED) {
    __shared__ Share own_room;
    Share& found = TIGHT ? *(Share*)unused_cells : own_room;
    const Segment last = segments[pairs - 1];
    const float spare = (gridDim.y - pairs + 0.5f) / max(last.before + last.count, 1);
    for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
      const Segment own = segments[pair];
      const int first = pair + (int)(own.before * spare), next = pair + 1 + (int)((own.before + own.count) * spare);
      if (first <= share.turn && (share.turn < next || pair == pairs - 1))
        found = {pair, own.start, own.count, share.turn - first, next - first};
    }
    __syncthreads();
    share = found;
    if (TIGHT) __syncthreads();
  }
  share.turns = min(share.turns, (share.count + LEAST_ROWS - 1) / LEAST_ROWS);
  return share;
}

struct __align__(CHUNK) Chunk { unsigned word[PICKED ? 4 : WORDS]; };
struct Loaded { Chunk chunk; int2 terms; };

// With `gathered`, the codes lie at the rows' list positions.
KERNEL __launch_bounds__(1024, 1) histogram(
    const u8* __restrict__ codes, i64 row_bytes, i64 rows, const Feature* __restrict__ features,
    i64 feature_count, i64 bins, const int2* __restrict__ low, const int2* __restrict__ high,
    const int* __restrict__ listed, i64 gathered, const Segment* __restrict__ segments, i64 pairs,
    i64 longer_than, u64* out, i64 cells) {
  extern __shared__ __align__(16) unsigned shared[];
  __shared__ int first_cells[WIDTH];
  const int t = threadIdx.x, first_feature = blockIdx.x * WIDTH;
  auto look_up = [=](int column) {
    return first_feature + column < feature_count ? features[first_feature + column].first_cell : -1;
  };
  const int first_cell = t < WIDTH ? look_up(t) : -1;
  const Share share = find_share(segments, pairs, rows, shared);
  if (share.turn >= share.turns || share.count <= longer_than) return;

  int picked[4];
#pragma unroll
  for (int j = 0; j < 4 * PICKED; ++j)
    picked[j] = features[min(first_feature + 4 * (t % LANES) + j, (int)feature_count - 1)].column;
  if (!PICKED) codes += first_feature + t % LANES * CHUNK;

  // Loads run ahead of the atomics: the codes by one turn, and the row numbers by two.
  const int stride = share.turns * (blockDim.x / LANES), last = share.start + share.count - 1;
  auto row_at = [&](int place) { return LISTED && !gathered ? listed[min(place, last)] : min(place, last); };
  int place = share.start + (share.turn * blockDim.x + t) / LANES, row = row_at(place);
  auto load = [&](int at) {
    const u8* const own = codes + (u64)(unsigned)(LISTED ? row : row_at(at)) * (unsigned)row_bytes;
    Loaded loaded;
    if (!PICKED) loaded.chunk = *(const Chunk*)own;
#pragma unroll
    for (int j = 0; j < 4 * PICKED; ++j) loaded.chunk.word[j] = own[picked[j]];
    loaded.terms = low[min(at, last)];
    row = row_at(at + stride);
    return loaded;
  };
  clear(shared, bins);
  Loaded next = load(place);
  if (!TIGHT && t < WIDTH) first_cells[t] = first_cell;
  __syncthreads();

  u64* const sums = out + share.pair * cells * 2;
  auto add = [&](int column, int bin, int is_hessian, i64 amount) {
    const int cell = TIGHT ? look_up(column) : first_cells[column];
    if (cell >= 0) atomicAdd(sums + 2 * (cell + bin) + is_hessian, (u64)amount);
  };
  const Tally tally;
  for (; __any_sync(WARP, place <= last); place += stride) {
    Loaded now = next;
    next = load(place + stride);
#pragma unroll
    for (int j = 1; j < 4 * PICKED; ++j) now.chunk.word[0] += now.chunk.word[j] << 8 * j;
    tally(shared, now.chunk.word, now.terms, place <= last, [&] { return high + (LISTED ? listed[place] : place); }, add);
  }
  const int hessian = CONSTANT ? low[last].y & 0x7fffffff : 0;
  __syncthreads();
  flush(shared, bins, hessian, add);
}
