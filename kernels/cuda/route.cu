// Sends rows down a growing tree. Compiled for each type ID of the rows' node numbers.
// VARIANTS ID=u8,u16,int ROUTE_BLOCKS=2 SPARSE=0,1 PACKED=0,1
constexpr int THREADS = 512, UNROLL = 8, TILE = THREADS * UNROLL;

// Eleven words: an odd stride spreads the rules over the banks.
struct Rule { unsigned mask[8]; int feature_and_side, taken, shift; };

// The last block to finish gives the children their spans, and lays out the histograms' work.
INLINE void place_lists(const Node* nodes, const Pair* pairs, int pair_count, int first_child,
                        int2* spans, Segment* segments, int* counters, int* totals) {
  for (int first = 0, before = 0; first < pair_count; first += THREADS) {
    const int pair = first + threadIdx.x;
    const int count = pair < pair_count ? atomicExch(counters + pair, 0) : 0;
    const int cost = count ? count + FLUSH_ROWS : 0;
    int total;
    const int earlier = before + block_prefix(cost, totals, total);
    before += total;
    if (pair >= pair_count) continue;
    const int parent = pairs[pair].parent, side = smaller_side(nodes[parent]);
    const int2 span = spans[parent];
    spans[first_child + 2 * pair + side] = make_int2(span.x, count);
    spans[first_child + 2 * pair + 1 - side] = make_int2(span.x + count, span.y - count);
    segments[pair] = {span.x, count, earlier, cost};
  }
}

KERNEL __launch_bounds__(THREADS, ROUTE_BLOCKS) route(
    CODE_PARAMETERS, i64 rows,
    const int2* __restrict__ low, const Node* nodes, i64 first_parent,
    const int* __restrict__ pair_of, i64 span, const Pair* pairs, i64 pair_count, i64 first_child,
    ID* at, int2* spans, int* listed, int2* listed_low, Segment* segments, int* counters) {
  extern __shared__ int shared[];
  __shared__ unsigned staged[TILE];  // the tile's listed rows, pair by pair: pair << 16 | row
  __shared__ int staged_count;
  Rule* const rules = (Rule*)shared;
  const int t = threadIdx.x;
  for (int word = t; word < 8 * pair_count; word += THREADS) {
    const Node& node = nodes[pairs[word >> 3].parent];
    rules[word >> 3].mask[word & 7] = node.mask[word & 7];
    if (word & 7) continue;
    rules[word >> 3].feature_and_side = node.feature < 0 ? -1 : 2 * node.feature + smaller_side(node);
    rules[word >> 3].taken = 0;
  }

  for (int tile = blockIdx.x * TILE; tile < rows; tile += gridDim.x * TILE) {
    int pair[UNROLL], code[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const int row = tile + u * THREADS + t;
      pair[u] = row < rows ? (int)at[row] - (int)first_parent : -1;
    }
    __syncthreads();
    if (!t) staged_count = 0;
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      pair[u] = (unsigned)pair[u] < (unsigned)span ? pair_of[pair[u]] : -1;
      const int feature = pair[u] < 0 ? -1 : rules[pair[u]].feature_and_side >> 1;
      code[u] = feature < 0 ? -1 : CODE_AT(feature, tile + u * THREADS + t);
    }
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      int list = -1;
      if (code[u] >= 0) {
        const int side = goes_right(rules[pair[u]].mask, code[u]);
        at[tile + u * THREADS + t] = (int)first_child + 2 * pair[u] + side;
        if (side == (rules[pair[u]].feature_and_side & 1)) list = pair[u];
      }
      pair[u] = list < 0 ? -1 : list << 16 | atomicAdd(&rules[list].taken, 1);
    }
    __syncthreads();
    for (int list = t; list < pair_count; list += THREADS) {
      const int count = rules[list].taken;
      if (!count) continue;
      rules[list].taken = atomicAdd(&staged_count, count);
      rules[list].shift = spans[pairs[list].parent].x + atomicAdd(counters + list, count) - rules[list].taken;
    }
    __syncthreads();
#pragma unroll
    for (int u = 0; u < UNROLL; ++u)
      if (pair[u] >= 0)
        staged[rules[pair[u] >> 16].taken + (pair[u] & 0xffff)] = (pair[u] & ~0xffff) | (u * THREADS + t);
    __syncthreads();
    for (int list = t; list < pair_count; list += THREADS) rules[list].taken = 0;
    // Staging makes these stores contiguous within each list.
#pragma unroll 4
    for (int index = t, count = staged_count; index < count; index += THREADS) {
      const int row = tile + (staged[index] & 0xffff), position = index + rules[staged[index] >> 16].shift;
      listed[position] = row;
      listed_low[position] = low[row];
    }
  }

  __threadfence();
  if (!__syncthreads_or(!t && atomicAdd(counters + MAX_PAIRS, 1) == gridDim.x - 1)) return;
  if (!t) counters[MAX_PAIRS] = 0;
  place_lists(nodes, pairs, pair_count, first_child, spans, segments, counters, (int*)staged);
}

// A small tree is walked in shared memory; `staged_nodes` is 0 for a large one.
KERNEL __launch_bounds__(THREADS) add_leaves(
    CODE_PARAMETERS, i64 rows,
    const Node* __restrict__ tree, i64 staged_nodes, ID* at, double* margin) {
  extern __shared__ int shared[];
  for (int word = threadIdx.x; word < staged_nodes * NODE_WORDS; word += THREADS)
    ((i64*)shared)[word] = ((const i64*)tree)[word];
  __syncthreads();
  const Node* const nodes = staged_nodes ? (const Node*)shared : tree;
  constexpr int ABREAST = 4;
  for (i64 first = blockIdx.x * (ABREAST * THREADS) + threadIdx.x; first < rows;
       first += gridDim.x * (ABREAST * THREADS)) {
    int node[ABREAST], code[ABREAST];
    double sum[ABREAST];
#pragma unroll
    for (int u = 0; u < ABREAST; ++u) {
      const i64 row = first + u * THREADS;
      node[u] = row >= rows ? -1 : at ? at[row] : 0;
      sum[u] = row < rows ? margin[row] : 0;
    }
    for (bool walking = true; walking;) {
      walking = false;
#pragma unroll
      for (int u = 0; u < ABREAST; ++u) {
        const int feature = node[u] < 0 ? -1 : nodes[node[u]].feature;
        code[u] = feature < 0 ? -1 : CODE_AT(feature, first + u * THREADS);
      }
#pragma unroll
      for (int u = 0; u < ABREAST; ++u) {
        if (node[u] < 0) continue;
        const Node& here = nodes[node[u]];
        const int side = code[u] < 0 ? -1 : goes_right(here.mask, code[u]);
        if (side >= 0 && here.left) {
          node[u] = here.left + side, walking = true;
        } else {  // value, left_value and right_value lie in a row
          margin[first + u * THREADS] = sum[u] + (&here.value)[side + 1];
          if (at) at[first + u * THREADS] = 0;
          node[u] = -1;
        }
      }
    }
  }
}
