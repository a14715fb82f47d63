// Sends rows down a growing tree. Compiled for each type ID of the rows' node numbers.
// VARIANTS ID=u8,u16,int BLOCKS=2 UNROLL=4 SPARSE=0,1
constexpr int THREADS = 512, TILE = THREADS * UNROLL;

// Thirteen words: an odd stride spreads the rules over the banks.
struct Rule { unsigned mask[8]; int feature_and_side, start, rows, taken, shift; };

// Gives the children their spans and the pairs their lists, once all rows are counted.
INLINE void place_lists(const Rule* rules, int pair_count, int first_child, int2* spans,
                        Segment* segments, int* counters, int* totals) {
  for (int first = 0, before = 0; first < pair_count; first += THREADS) {
    const int pair = first + threadIdx.x;
    const int count = pair < pair_count ? atomicExch(counters + pair, 0) : 0;
    int total;
    const int earlier = before + block_prefix(count, totals, total);
    before += total;
    if (pair >= pair_count) continue;
    const Rule& rule = rules[pair];
    share_span(make_int2(rule.start, rule.rows), rule.feature_and_side & 1, count, spans + first_child + 2 * pair);
    segments[pair] = {rule.start, count, earlier};
  }
}

KERNEL __launch_bounds__(THREADS, BLOCKS) route(
    CODE_PARAMETERS, i64 rows, const int2* __restrict__ low, const Node* __restrict__ nodes, i64 first_parent,
    const int* __restrict__ pair_of, i64 span, const Pair* __restrict__ pairs, i64 pair_count, i64 first_child,
    ID* at, int2* spans, int* listed, int2* listed_low, Segment* segments, int* counters) {
  // The tile's listed rows, pair by pair: their terms, and pair << 16 | row.
  extern __shared__ int2 staged_low[];
  unsigned* const staged = (unsigned*)(staged_low + TILE);
  Rule* const rules = (Rule*)(staged + TILE);
  __shared__ int staged_count;
  const int t = threadIdx.x, stride = gridDim.x * TILE;

  int node[UNROLL];
  auto load_nodes = [&](int tile) {
    const ID* const own = at + tile + t;
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) node[u] = u * THREADS < (int)rows - tile - t ? own[u * THREADS] : -1;
  };
  load_nodes(blockIdx.x * TILE);
  for (int word = t; word < 8 * pair_count; word += THREADS) {
    const int parent = pairs[word >> 3].parent;
    const Node& split = nodes[parent];
    const int2 own = spans[parent];
    Rule& rule = rules[word >> 3];
    rule.mask[word & 7] = split.mask[word & 7];
    rule.feature_and_side = 2 * split.feature + smaller_side(split);
    rule.start = own.x, rule.rows = own.y, rule.taken = 0;
  }

  int ticket = 0;
  for (int tile = blockIdx.x * TILE; tile < rows; tile += stride) {
    int pair[UNROLL], code[UNROLL], rank[UNROLL];
    int2 terms[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const unsigned place = node[u] - (int)first_parent;
      pair[u] = place < (unsigned)span ? pair_of[place] : -1;
    }
    __syncthreads();
    if (!t) staged_count = 0;
    // Idle rows go through the motions with the first rule: branches would cost more, and make
    // each load wait for the one before.
    int rule[UNROLL], child[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      rule[u] = rules[max(pair[u], 0)].feature_and_side | pair[u] >> 31, pair[u] = max(pair[u], 0);
      code[u] = 0;
      if (rule[u] >= 0) code[u] = CODE_AT((unsigned)rule[u] >> 1, (unsigned)(tile + u * THREADS + t));
    }
    load_nodes(tile + stride);
    ID* const own_at = at + tile + t;
    const int2* const own_low = low + tile + t;
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) child[u] = goes_right(rules[pair[u]].mask, code[u]);
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      if (rule[u] >= 0) own_at[u * THREADS] = (int)first_child + 2 * pair[u] + child[u];
      pair[u] = rule[u] >= 0 && child[u] == (rule[u] & 1) ? pair[u] : -1;
    }
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) if (pair[u] >= 0) terms[u] = own_low[u * THREADS];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) if (pair[u] >= 0) rank[u] = atomicAdd(&rules[pair[u]].taken, 1);
    __syncthreads();
#pragma unroll 1
    for (int list = t; list < (int)pair_count; list += THREADS) {
      Rule& rule = rules[list];
      const int count = rule.taken;
      if (!count) continue;
      const int earlier = atomicAdd(counters + list, count);
      rule.taken = atomicAdd(&staged_count, count);
      rule.shift = rule.start + earlier - rule.taken;
    }
    __syncthreads();
    // The counts' atomics have returned, so the ticket needs no fence.
    if (!t && tile + stride >= rows) ticket = atomicAdd(counters + MAX_PAIRS, 1);
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const int index = rules[max(pair[u], 0)].taken + rank[u];
      if (pair[u] >= 0) staged[index] = pair[u] << 16 | (u * THREADS + t), staged_low[index] = terms[u];
    }
    __syncthreads();
#pragma unroll 1
    for (int list = t; list < (int)pair_count; list += THREADS) rules[list].taken = 0;
    // Staging makes these stores contiguous within each list.
#pragma unroll 2
    for (int index = t, count = staged_count; index < count; index += THREADS) {
      const int position = index + rules[staged[index] >> 16].shift;
      listed[position] = tile + (staged[index] & 0xffff), listed_low[position] = staged_low[index];
    }
  }

  if (!__syncthreads_or(!t && ticket == gridDim.x - 1)) return;
  if (!t) counters[MAX_PAIRS] = 0;
  place_lists(rules, pair_count, first_child, spans, segments, counters, (int*)staged);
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
