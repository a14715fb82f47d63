// Routes rows and tallies the smaller children in one pass, with no lists in between. A block keeps
// one slab's histograms for a group of pairs: every `groups`-th, so that the groups weigh about the same.
// With NIBBLES, each byte of the codes holds two columns of the slab.
// VARIANTS ID=u8,int BINS=16,256 NIBBLES=0,1 WIDTH=16,32 CONSTANT=1 UNROLL=4
// VARIANTS THREADS=1024 MOST_PAIRS=32 MOST_NODES=511
constexpr int CHUNK = WIDTH < 16 ? WIDTH : 16;
#include "tally.cuh"
constexpr int TILE = 32 * UNROLL, BATCH = 32 / LANES, CHUNK_BYTES = CHUNK >> NIBBLES;

struct __align__(CHUNK_BYTES) Chunk { unsigned word[CHUNK_BYTES / 4]; };
struct Entry { int row, pair; };
struct Loaded { Chunk chunk; int2 terms; Entry entry; };

// Without `fields`, each feature has a byte to itself.
KERNEL __launch_bounds__(THREADS, 1) descend(
    const u8* __restrict__ codes, unsigned row_bytes, const u8* __restrict__ columns, unsigned column_stride,
    unsigned row_stride, int rows, const Field* __restrict__ fields, const Feature* __restrict__ features,
    i64 feature_count, const int2* __restrict__ low, const int2* __restrict__ high, const Node* __restrict__ nodes,
    const Pair* __restrict__ pairs, int pair_count, int first_parent, int first_child, int groups,
    ID* at, int2* spans, int* counters, u64* out, i64 cells) {
  extern __shared__ __align__(16) unsigned shared[];
  // From the first parent on: column << 8 | the smaller child's number within the group, or -1.
  __shared__ int rules[MOST_NODES + 1];
  __shared__ unsigned masks[MOST_PAIRS][9];  // an odd stride spreads them over the banks
  __shared__ int counts[MOST_PAIRS], first_cells[WIDTH];
  __shared__ Entry queues[THREADS / 32 * (TILE + 32)];
  // The shuffle tells the compiler that a warp's lanes loop alike.
  const int t = threadIdx.x, lane = t & 31, warp = __shfl_sync(WARP, t >> 5, 0);
  const int slab = blockIdx.x / groups, group = blockIdx.x % groups;
  const int own_pairs = (pair_count - group + groups - 1) / groups, stride = gridDim.y * (THREADS / 32 * TILE);
  auto in_step = [=](int own_pair) { return own_pair * groups + group; };

  // Loads run ahead: the rows' nodes by two tiles, and the codes that they are split on by one.
  int first = (blockIdx.y * (THREADS / 32) + warp) * TILE, node[UNROLL], rule[UNROLL], code[UNROLL] = {};
  auto load_nodes = [&](int tile) {
    const ID* const own = at + (unsigned)(tile + lane);
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) node[u] = lane < rows - tile - 32 * u ? own[32 * u] : -1;
  };
  auto load_splits = [&](int tile) {
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      rule[u] = rules[min((unsigned)(node[u] - first_parent), MOST_NODES)];
      const u8* const own = columns + (u64)(unsigned)(tile + lane + 32 * u) * row_stride;
      if (rule[u] >= 0) code[u] = own[(u64)((unsigned)rule[u] >> 8) * column_stride];
    }
  };
  load_nodes(first);
  for (int index = t; index <= MOST_NODES; index += THREADS) rules[index] = -1;
  __syncthreads();
  for (int pair = warp; pair < own_pairs; pair += THREADS / 32) {
    const int parent = pairs[in_step(pair)].parent;
    const Node& split = nodes[parent];
    const Field field = fields ? fields[max(split.feature, 0)] : Field{split.feature, 0, 8};
    mask_bytes(split, field, masks[pair]);
    counts[pair] = 0;
    // The children get the rule too: the first slab's block may have moved a row there already.
    const int heir = lane == 2 ? parent : first_child + 2 * in_step(pair) + lane;
    if (lane < 3 && split.feature >= 0) rules[heir - first_parent] = field.column << 8 | 2 * pair + smaller_side(split);
  }
  // A chunk's low nibbles come first.
  const int feature = slab * WIDTH + (NIBBLES ? t & 16 | (t & 7) << 1 | t >> 3 & 1 : t);
  if (t < WIDTH) first_cells[t] = feature < feature_count ? features[feature].first_cell : -1;
  __syncthreads();
  load_splits(first);
  load_nodes(first + stride);
  clear(shared, BINS * own_pairs);
  __syncthreads();

  auto add = [&](int column, unsigned bin, int is_hessian, i64 amount) {
    u64* const sums = out + 2 * in_step(bin / BINS) * cells + is_hessian;
    if (first_cells[column] >= 0) atomicAdd(sums + 2 * (first_cells[column] + bin % BINS), (u64)amount);
  };
  const Tally tally;
  codes += (slab * LANES + lane % LANES) * CHUNK_BYTES;
  Loaded next = {{}, {}, {-1, 0}};
  // Each warp queues the rows to tally, and takes them a full batch at a time.
  Entry* const queue = queues + warp * (TILE + 32);
  for (int queued = 0; first < rows; first += stride) {
    ID* const own_at = at + (unsigned)(first + lane);
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const int pair = rule[u] >> 1 & (MOST_PAIRS - 1), side = goes_right(masks[pair], code[u]);
      const bool is_taken = rule[u] >= 0 && side == (rule[u] & 1);
      const unsigned taken = __ballot_sync(WARP, is_taken);
      Entry* const place = queue + queued + __popc(taken & ((1u << lane) - 1));
      if (is_taken) *place = {first + lane + 32 * u, pair};
      if (rule[u] >= 0 && !slab) own_at[32 * u] = first_child + 2 * in_step(pair) + side;
      queued += __popc(taken);
    }
    load_splits(first + stride);
    load_nodes(first + 2 * stride);
    __syncwarp();
    // After the last tile come a short batch, and an empty one to have that tallied.
    for (const int least = first + stride < rows ? BATCH : 1 - BATCH; queued >= least;) {
      const Loaded now = next;
      queued -= BATCH;
      next.entry.row = -1;
      if (queued + lane / LANES >= 0) {
        next.entry = queue[queued + lane / LANES];
        next.chunk = *(const Chunk*)(codes + (u64)(unsigned)next.entry.row * row_bytes);
        next.terms = low[(unsigned)next.entry.row];
        atomicAdd(counts + next.entry.pair, 1);
      }
      if (!__any_sync(WARP, now.entry.row >= 0)) continue;
      unsigned word[WORDS];
#pragma unroll
      for (int w = 0; w < WORDS; ++w)
        word[w] = NIBBLES ? now.chunk.word[w & 1] >> 4 * (w >> 1) & 0x0f0f0f0f : now.chunk.word[w];
      const int first_bin = BINS * now.entry.pair;
      tally(shared + 64 * first_bin, word, now.terms, now.entry.row >= 0, [&] { return high + now.entry.row; },
            [&](int column, int bin, int is_hessian, i64 amount) { add(column, first_bin + bin, is_hessian, amount); });
    }
    __syncwarp();
  }
  const int hessian = CONSTANT ? low[0].y & 0x7fffffff : 0;
  __syncthreads();
  const int earlier = !slab && t < own_pairs ? atomicAdd(counters + in_step(t), counts[t] / LANES) : 0;
  flush(shared, BINS * own_pairs, hessian, add);

  // The last block gives the children their spans, for the lists of deeper steps. The ticket
  // depends on what the counts' atomics returned, so it needs no fence.
  if (slab || warp) return;
  const int done = __all_sync(WARP, earlier >= 0);
  if (!__any_sync(WARP, !t && atomicAdd(counters + MAX_PAIRS, done) == groups * gridDim.y - 1)) return;
  if (!t) counters[MAX_PAIRS] = 0;
  for (int pair = t; pair < pair_count; pair += 32) {
    const int parent = pairs[pair].parent;
    share_span(spans[parent], smaller_side(nodes[parent]), atomicExch(counters + pair, 0), spans + first_child + 2 * pair);
  }
}
