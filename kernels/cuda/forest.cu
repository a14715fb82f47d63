// A forest's rows and splits; forest_records.py describes the layouts. Histograms are
// [bin][channel], and lie in shared memory with SHARED. A warp scans one feature of a node.
// VARIANTS imbalance=tallywood.kernels.forest_records:imbalance
// VARIANTS deviation=tallywood.kernels.forest_records:deviation
// VARIANTS logarithm=tallywood.kernels.forest_records:logarithm
// VARIANTS CLASSES=0,3 LOGARITHMIC=1 MASKS=1 SHARED=0,1
constexpr int GAIN = 0, RULE = 1, SUMS = 2, MASK_WORDS = 4, MASKED = 255, ROW_BITS = 27;
constexpr int SUBTREE_ROWS = 4096;
constexpr int CHANNELS = 1 + (CLASSES ? CLASSES : 2), WORDS = SUMS + CHANNELS + MASKS * MASK_WORDS;
constexpr int THREADS = 256, WARPS = THREADS / 32, EACH = 8;  // EACH: a thread's rows in a tile
constexpr unsigned ROW = (1u << ROW_BITS) - 1;
constexpr double NO_SPLIT = -1;

struct Rules { i64 features, bins, tried, min_leaf, min_split, max_depth, min_weight; };
struct Span { i64 start, count, first_tile; };
struct Subtree { i64 first, count, key, depth; double floor; i64 most_nodes; };

INLINE bool goes_left(unsigned rule, const i64* mask, int code) {
  if (MASKS && (rule & 255) == MASKED) return mask[code >> 6] >> (code & 63) & 1;
  return code <= (rule & 255) || code == (rule >> 8 & 255);
}

// Shared memory adds only 32-bit words natively, so the carry goes separately.
INLINE void add(i64* cell, i64 value) {
  if (!SHARED) return (void)atomicAdd((u64*)cell, (u64)value);
  const unsigned before = atomicAdd((unsigned*)cell, (unsigned)value);
  const unsigned high = (unsigned)(value >> 32) + (before + (unsigned)value < before);
  if (high) atomicAdd((unsigned*)cell + 1, high);
}

INLINE void add_row(i64* cell, longlong2 terms) {
  SHARED ? (void)atomicAdd((unsigned*)cell, 1u) : add(cell, 1);
  add(cell + 1 + (CLASSES ? terms.y : 0), terms.x);
  if (!CLASSES) add(cell + 2, terms.y);
}

INLINE longlong2 drawn(const longlong2* terms, unsigned item) {
  const longlong2 once = terms[item & ROW];
  return make_longlong2(once.x * (item >> ROW_BITS), once.y * (CLASSES ? 1 : item >> ROW_BITS));
}

// The node whose span holds this block's tile.
INLINE int node_of_tile(const Span* spans, int count) {
  int node = 0;
  for (; count > 1; count -= count >> 1)
    if (spans[node + (count >> 1)].first_tile <= blockIdx.x) node += count >> 1;
  return node;
}

// Reserves room for each thread's items after `*cursor`, and returns where its own begin.
INLINE i64 reserve(int own, u64* cursor) {
  __shared__ int totals[32];
  __shared__ i64 start;
  int total;
  const int before = block_prefix(own, totals, total);
  if (!threadIdx.x) start = atomicAdd(cursor, (u64)total);
  __syncthreads();
  return start + before;
}

KERNEL __launch_bounds__(THREADS) draw(const i64* numbers, i64 rows, const longlong2* trees,
                                       const i64* odds, i64 most, unsigned* lists, u64* counts) {
  const longlong2 tree = trees[blockIdx.y];
  const i64 first = (blockIdx.x * (i64)THREADS + threadIdx.x) * EACH;
  unsigned draws[EACH] = {};
  int own = 0;
#pragma unroll
  for (int u = 0; u < EACH; ++u) {
    if (first + u >= rows) continue;
    const i64 number = numbers[first + u], chance = stream(tree.x, ROW_STREAM + number) & ((1LL << 62) - 1);
    while (draws[u] < most && chance >= odds[draws[u]]) ++draws[u];
    draws[u] = max(draws[u], (unsigned)(number == tree.y));
    own += draws[u] > 0;
  }
  lists += blockIdx.y * rows + reserve(own, counts + blockIdx.y);
#pragma unroll
  for (int u = 0; u < EACH; ++u)
    if (draws[u]) *lists++ = (unsigned)(first + u) | draws[u] << ROW_BITS;
}

// A block takes a tile of one node's rows, and `group` of its features.
KERNEL __launch_bounds__(2 * THREADS) tally(
    const u8* __restrict__ codes, i64 row_bytes, const longlong2* __restrict__ terms,
    const unsigned* __restrict__ lists, const Span* spans, i64 nodes, i64 tile, const i64* keys,
    i64 first, i64 group, Rules rules, i64* out) {
  extern __shared__ i64 workspace[];
  __shared__ int chosen[THREADS];
  const int node = node_of_tile(spans, nodes), size = rules.bins * CHANNELS, slot = blockIdx.y * group;
  const int slots = min(group, min(rules.tried, rules.features - first) - slot);
  out += (node * rules.tried + slot) * size;
  i64* const cells = SHARED ? workspace : out;
  if (threadIdx.x < slots) chosen[threadIdx.x] = feature_at(keys[node], first + slot + threadIdx.x, rules.features);
  for (int at = threadIdx.x; SHARED && at < slots * size; at += blockDim.x) cells[at] = 0;
  __syncthreads();
  const Span span = spans[node];
  const i64 begin = (blockIdx.x - span.first_tile) * tile, end = min(begin + tile, span.count);
  for (i64 index = begin + threadIdx.x; index < end; index += blockDim.x) {
    const unsigned item = lists[span.start + index];
    const u8* const row = codes + (item & ROW) * row_bytes;
    const longlong2 own = drawn(terms, item);
#pragma unroll 4
    for (int at = 0; at < slots; ++at) add_row(cells + at * size + row[chosen[at]] * CHANNELS, own);
  }
  __syncthreads();
  for (int at = threadIdx.x; SHARED && at < slots * size; at += blockDim.x)
    if (cells[at]) atomicAdd((u64*)out + at, (u64)cells[at]);
}

// Left rows fill the span in the other half from its start, and right ones from its end.
// `cursors` counts the left ones in its high word and the right ones in its low word.
KERNEL __launch_bounds__(THREADS) partition(
    const u8* __restrict__ columns, i64 feature_stride, i64 row_stride, unsigned* lists, i64 half,
    const Span* spans, i64 count, const i64* nodes, i64 words, u64* cursors) {
  __shared__ int totals[32];
  __shared__ u64 start;
  const int at = node_of_tile(spans, count), lane = threadIdx.x & 31;
  const Span span = spans[at];
  const i64* const mask = nodes + (at + 1) * words - MASK_WORDS;
  const unsigned rule = nodes[at * words + RULE];
  const i64 begin = (blockIdx.x - span.first_tile) * THREADS * EACH + (threadIdx.x - lane) * EACH + lane;
  columns += (rule >> 16) * feature_stride;
  unsigned items[EACH], lefts[EACH], rights[EACH];
  u8 codes[EACH];
#pragma unroll
  for (int u = 0; u < EACH; ++u) items[u] = begin + 32 * u < span.count ? lists[span.start + begin + 32 * u] : 0;
#pragma unroll
  for (int u = 0; u < EACH; ++u) codes[u] = columns[(items[u] & ROW) * row_stride];
  int own = 0, total;
#pragma unroll
  for (int u = 0; u < EACH; ++u) {
    lefts[u] = __ballot_sync(WARP, items[u] && goes_left(rule, mask, codes[u]));
    rights[u] = __ballot_sync(WARP, items[u]) & ~lefts[u];
    own += __popc(lefts[u]) << 16 | __popc(rights[u]);
  }
  const int before = __shfl_sync(WARP, block_prefix(lane ? 0 : own, totals, total), 0);
  if (!threadIdx.x) start = atomicAdd(cursors + at, (u64)(total >> 16) << 32 | (total & 0xFFFF));
  __syncthreads();
  unsigned* const moved = lists + (span.start < half ? span.start + half : span.start - half);
  int low = (start >> 32) + (before >> 16), high = span.count - 1 - (unsigned)start - (before & 0xFFFF);
  const unsigned earlier = (1u << lane) - 1;
#pragma unroll
  for (int u = 0; u < EACH; ++u) {
    if (items[u])
      moved[lefts[u] >> lane & 1 ? low + __popc(lefts[u] & earlier) : high - __popc(rights[u] & earlier)] = items[u];
    low += __popc(lefts[u]), high -= __popc(rights[u]);
  }
}

KERNEL __launch_bounds__(THREADS) gather(
    const u64* __restrict__ codes, i64 row_words, const longlong2* __restrict__ terms,
    const unsigned* __restrict__ lists, const longlong2* spans, const i64* places, u64* out_codes,
    longlong2* out_terms) {
  const int count = spans[blockIdx.x].y, words = row_words;
  const i64 place = places[blockIdx.x];
  lists += spans[blockIdx.x].x;
  for (int at = threadIdx.x; at < count; at += THREADS) out_terms[place + at] = drawn(terms, lists[at]);
#pragma unroll 4
  for (int at = threadIdx.x; at < count * words; at += THREADS)
    out_codes[place * words + at] = codes[(lists[at / words] & ROW) * row_words + at % words];
}

// `sums` is any function from a channel to its sum.
template <class Sums> INLINE i64 weight_of(Sums sums) {
  i64 weight = 0;
  for (int channel = 1; channel <= (CLASSES ? CLASSES : 1); ++channel) weight += sums(channel);
  return weight;
}

template <class Sums> INLINE bool is_open(Sums sums, const Rules& rules) {
  int present = 0;
  for (int channel = 1; channel <= CLASSES; ++channel) present += sums(channel) > 0;
  return present != 1 && sums(0) >= max(rules.min_split, 2 * rules.min_leaf);
}

INLINE auto reader(const i64* sums) { return [sums](int channel) { return sums[channel]; }; }

INLINE double information(double part, double weight, double total, double whole) {
  if (part == 0) return 0;
  int exponent;
  const double mantissa = frexp(part * whole / (weight * total), &exponent);
  return part * logarithm(mantissa, exponent);
}

template <class Sums> INLINE double gain_of(Sums left, const i64* total, i64 weight, const Rules& rules) {
  const i64 left_weight = weight_of(left);
  if (min(left(0), total[0] - left(0)) < rules.min_leaf) return NO_SPLIT;
  if (min(left_weight, weight - left_weight) < rules.min_weight) return NO_SPLIT;
  const double lw = left_weight, rw = weight - left_weight, whole = weight;
  if (LOGARITHMIC && !CLASSES && min(left(2), total[2] - left(2)) <= 0) return NO_SPLIT;
  double gain = 0;
  for (int channel = CLASSES ? 1 : 2; channel < CHANNELS; ++channel) {
    if (CLASSES > 2 && !total[channel]) continue;
    const double own = left(channel), other = total[channel] - left(channel), both = total[channel];
    gain += LOGARITHMIC ? information(own, lw, both, whole) + information(other, rw, both, whole)
                        : imbalance(own, lw, other, rw);
  }
  return LOGARITHMIC ? fmax(gain, 0.0) : gain / (lw * rw * whole);
}

// A warp's best split so far, and the codes that its node has, in the order of the scan.
struct Candidate { double gain; int position; unsigned rule; i64 mask[MASK_WORDS]; u8 order[256]; };

INLINE void sort_categories(const i64* cells, u8* order, int present, const i64* total) {
  const int lane = threadIdx.x & 31;
  int channel = CLASSES ? 1 : 2;
  for (int other = 2; other <= CLASSES; ++other) channel = total[other] > total[channel] ? other : channel;
  auto ratio_at = [&](int rank) {
    const i64* const cell = cells + order[min(rank, present - 1)] * CHANNELS;
    return (double)cell[channel] / (double)weight_of(reader(cell));
  };
  u64 ranks = 0, codes = 0;  // a byte for each of this lane's turns
  for (int first = 0; first < present; first += 32) {
    const double ratio = ratio_at(first + lane);
    int rank = 0;
    for (int others = 0; others < present; others += 32) {
      const double held = ratio_at(others + lane);
      for (int source = 0; source < min(32, present - others); ++source) {
        const double other = __shfl_sync(WARP, held, source);
        rank += other < ratio || (other == ratio && others + source < first + lane);
      }
    }
    ranks |= (u64)(rank & 255) << (first / 4), codes |= (u64)order[first + lane] << (first / 4);
  }
  __syncwarp();
  for (int rank = lane; rank < present; rank += 32, ranks >>= 8, codes >>= 8) order[ranks & 255] = codes;
  __syncwarp();
}

INLINE void write_mask(Candidate& best, int present, int cut, int last, bool absent_left) {
  for (int rank = 0; rank < present; ++rank) absent_left = best.order[rank] == last ? rank <= cut : absent_left;
  for (int word = 0; word < MASK_WORDS; ++word) best.mask[word] = -(i64)absent_left;
  for (int rank = 0; rank < present; ++rank)
    if ((rank <= cut) != absent_left) best.mask[best.order[rank] >> 6] ^= 1ULL << (best.order[rank] & 63);
}

// Replaces `best` and its `left` sums if this feature gains more. Clears the cells.
INLINE void scan(i64* cells, int feature, int position, const Feature* features, const i64* total,
                 const Rules& rules, Candidate& best, i64* left) {
  const int lane = threadIdx.x & 31, last = features[feature].bins - 1, kind = features[feature].kind;
  const double to_beat = best.gain;
  u8* const order = best.order;
  int present = 0;
  for (int code = lane; code - lane <= last; code += 32) {
    const bool seen = code <= last && cells[code * CHANNELS];
    const unsigned all = __ballot_sync(WARP, seen);
    if (seen) order[present + __popc(all & ((1u << lane) - 1))] = code;
    present += __popc(all);
  }
  __syncwarp();
  if (MASKS && kind == CATEGORICAL) sort_categories(cells, order, present, total);
  auto cell_at = [&](int rank) { return cells + order[rank] * CHANNELS; };
  for (int first = 0; first < present - 1; first += 32) {  // the cells become running sums
    const bool mine = first + lane < present - 1;
    i64* const cell = cell_at(mine ? first + lane : 0);
    for (int channel = 0; channel < CHANNELS; ++channel) {
      if (CLASSES > 2 && !total[channel]) continue;
      const i64 sum = warp_prefix(mine ? cell[channel] : 0) + (first ? cell_at(first - 1)[channel] : 0);
      if (mine) cell[channel] = sum;
    }
    __syncwarp();
  }
  const bool has_missing = kind == NUMERIC_WITH_MISSING && order[present - 1] == last;
  const i64 weight = weight_of(reader(total));
  auto left_of = [&](int choice) {  // a choice is a rank, plus 256 if missing values go left
    return [cell = cell_at(choice & 255), extra = cells + last * CHANNELS, choice](int channel) {
      return cell[channel] + (choice >> 8 ? extra[channel] : 0);
    };
  };
  double gain = NO_SPLIT;
  int choice = 0;
  for (int side = 0; side <= has_missing; ++side)
    for (int rank = lane; rank < present - 1 - side; rank += 32) {
      const double found = gain_of(left_of(side << 8 | rank), total, weight, rules);
      if (found > gain) gain = found, choice = side << 8 | rank;
    }
  if (__any_sync(WARP, gain > to_beat)) {
#pragma unroll
    for (int distance = 16; distance; distance >>= 1) {
      const double other = __shfl_xor_sync(WARP, gain, distance);
      const int other_choice = __shfl_xor_sync(WARP, choice, distance);
      if (other > gain || (other == gain && other_choice < choice)) gain = other, choice = other_choice;
    }
    for (int channel = lane; channel < CHANNELS; channel += 32) left[channel] = left_of(choice)(channel);
    if (!lane) {
      const int cut = choice & 255, next = order[cut + 1];
      const bool heavier_left = 2 * weight_of(left_of(choice)) > weight;
      int limit = (order[cut] + next - 1) >> 1, missing_left = choice >> 8;
      if (MASKS && kind == CATEGORICAL) {
        limit = MASKED;
        write_mask(best, present, cut, last, heavier_left);
      } else if (kind == NUMERIC_WITH_MISSING) {
        limit = next == last ? last - 1 : limit;
        missing_left = has_missing ? missing_left : heavier_left;
      }
      best.gain = gain, best.position = position;
      best.rule = (unsigned)feature << 16 | missing_left * last << 8 | limit;
    }
    __syncwarp();
  }
  for (int rank = lane; rank < present; rank += 32)
    for (int channel = 0; channel < CHANNELS; ++channel) cell_at(rank)[channel] = 0;
  __syncwarp();
}

// The warp with the node's split among its features from `first` to `stop`, or -1.
// `fill(position, feature)` gives a warp that feature's histogram.
template <class Fill> INLINE int choose(
    i64 key, int first, int stop, const Feature* features, const Rules& rules, const i64* total,
    Candidate* candidates, i64* lefts, Fill fill) {
  const int warp = threadIdx.x >> 5, warps = blockDim.x >> 5;
  if (!(threadIdx.x & 31)) candidates[warp].gain = NO_SPLIT;
  __syncwarp();
  for (int to; first < stop; first = to) {
    to = min(first ? first + warps : (int)rules.tried, stop);
    for (int position = first + warp; position < to; position += warps) {
      const int feature = feature_at(key, position, rules.features);
      scan(fill(position, feature), feature, position, features, total, rules,
           candidates[warp], lefts + warp * CHANNELS);
    }
    __syncthreads();
    int winner = -1, place = 0;
    double most = NO_SPLIT;
    for (int other = 0; other < warps; ++other) {
      const double gain = first ? fmin(candidates[other].gain, 0.0) : candidates[other].gain;
      if (gain > most || (gain == most && gain >= 0 && candidates[other].position < place))
        winner = other, most = gain, place = candidates[other].position;
    }
    if (winner >= 0) return winner;
    __syncthreads();
  }
  return -1;
}

// By one warp.
INLINE void add_children(i64* node, i64 offset, const Candidate& split, const i64* left) {
  i64* const child = node + offset * WORDS;
  for (int word = threadIdx.x & 31; word < WORDS; word += 32) {
    const bool is_sum = word >= SUMS && word < SUMS + CHANNELS;
    child[word] = is_sum ? left[word - SUMS] : 0;
    child[WORDS + word] = is_sum ? node[word] - left[word - SUMS] : 0;
    if (word == GAIN) node[word] = __double_as_longlong(split.gain);
    if (word == RULE) node[word] = offset << 32 | split.rule;
    if (word >= SUMS + CHANNELS && (split.rule & 255) == MASKED) node[word] = split.mask[word - SUMS - CHANNELS];
  }
}

// A block for each node.
KERNEL __launch_bounds__(THREADS) search(i64* cells, const i64* keys, i64 first,
                                         const Feature* features, Rules rules, i64* found) {
  extern __shared__ i64 workspace[];
  __shared__ Candidate candidates[WARPS];
  const i64 size = rules.bins * CHANNELS;
  i64* const node = found + blockIdx.x * 3LL * WORDS;
  cells += blockIdx.x * rules.tried * size;
  for (int channel = threadIdx.x >> 5; channel < CHANNELS; channel += blockDim.x >> 5) {
    i64 sum = 0;
    for (int code = threadIdx.x & 31; code < rules.bins; code += 32) sum += cells[code * CHANNELS + channel];
    sum = warp_prefix(sum);
    if ((threadIdx.x & 31) == 31) node[SUMS + channel] = sum;
  }
  __syncthreads();
  if (!is_open(reader(node + SUMS), rules)) return;
  const int winner = choose(keys[blockIdx.x], first, min(first + rules.tried, rules.features), features,
                            rules, node + SUMS, candidates, workspace,
                            [&](int position, int) { return cells + (position - first) * size; });
  if (winner < 0) node[GAIN] = __double_as_longlong(NO_SPLIT);
  if (threadIdx.x >> 5 == winner) add_children(node, 1, candidates[winner], workspace + winner * CHANNELS);
}

struct Waiting { i64 key; int node, depth; short start, count; bool half; };

// A block takes a subtree at a time, depth first and the smaller child first, so that few nodes wait.
// `counters` holds the next subtree and the next free node.
KERNEL __launch_bounds__(THREADS, 4) finish(
    const u8* __restrict__ all_codes, i64 row_bytes, const longlong2* __restrict__ all_terms,
    const Subtree* subtrees, i64 count, const Feature* __restrict__ features, Rules rules,
    i64* nodes, int* counters, i64* spare) {
  extern __shared__ i64 workspace[];
  __shared__ Candidate candidates[WARPS];
  __shared__ Waiting stack[16];
  __shared__ u16 lists[2][SUBTREE_ROWS];
  __shared__ int root, cursors[2];
  const int t = threadIdx.x, lane = t & 31, warps = blockDim.x >> 5, size = rules.bins * CHANNELS;
  i64* const cells = (SHARED ? workspace + warps * CHANNELS : spare + (i64)blockIdx.x * warps * size) + (t >> 5) * size;
  for (int at = lane; at < size; at += 32) cells[at] = 0;
  while (true) {
    __syncthreads();
    if (!t) root = atomicAdd(counters, 1);
    __syncthreads();
    if (root >= count) return;
    const Subtree subtree = subtrees[root];
    if (subtree.depth >= rules.max_depth || !is_open(reader(nodes + (i64)root * WORDS + SUMS), rules)) continue;
    const u8* const codes = all_codes + subtree.first * row_bytes;
    const longlong2* const terms = all_terms + subtree.first;
    for (int at = t; at < subtree.count; at += blockDim.x) lists[0][at] = at;
    if (!t) stack[0] = {subtree.key, root, (int)subtree.depth, 0, (short)subtree.count, false};
    for (int top = 1; top;) {
      __syncthreads();
      const Waiting here = stack[--top];
      const u16* const listed = lists[here.half] + here.start;
      i64* const node = nodes + (i64)here.node * WORDS;
      const i64* const total = node + SUMS;
      if (!t) cursors[0] = cursors[1] = 0;
      if (!CLASSES) {
        bool differs = false;
        for (int at = t; at < here.count && !differs; at += blockDim.x)
          differs = deviation(terms[listed[at]].y, terms[listed[at]].x, (double)total[2] / (double)total[1]) > 1;
        if (!__syncthreads_or(differs)) continue;
      }
      auto fill = [&](int, int feature) {
#pragma unroll 4
        for (int at = lane; at < here.count; at += 32)
          add_row(cells + codes[listed[at] * (int)row_bytes + feature] * CHANNELS, terms[listed[at]]);
        __syncwarp();
        return cells;
      };
      const int winner = choose(here.key, 0, rules.features, features, rules, total, candidates, workspace, fill);
      if (winner < 0 || candidates[winner].gain < subtree.floor) continue;

      const Candidate& split = candidates[winner];
      const i64* const left = workspace + winner * CHANNELS;
      const int counts[2] = {(int)left[0], here.count - (int)left[0]}, larger = counts[1] > counts[0];
      const bool deeper = here.depth + 1 < rules.max_depth;
      const bool left_open = deeper && is_open(reader(left), rules);
      const bool right_open = deeper && is_open([&](int channel) { return total[channel] - left[channel]; }, rules);
      if (t >> 5 == warps - 1) {
        const int child = __shfl_sync(WARP, lane ? 0 : atomicAdd(counters + 1, 2), 0);
        add_children(node, child - here.node, split, left);
        if (lane < 2 && (lane ? right_open : left_open))
          stack[top + (lane != larger && left_open && right_open)] = {
              stream(here.key, lane), child + lane, here.depth + 1, (short)(here.start + lane * counts[0]),
              (short)(lane ? counts[1] : counts[0]), !here.half};
      }
      top += left_open + right_open;
      if (!left_open && !right_open) continue;
      u16* const moved = lists[!here.half] + here.start;
      for (int at = t; at - lane < here.count; at += blockDim.x) {
        const int row = listed[min(at, here.count - 1)];
        const bool is_left = goes_left(split.rule, split.mask, codes[row * (int)row_bytes + (split.rule >> 16)]);
        const unsigned lefts = __ballot_sync(WARP, at < here.count && is_left);
        const unsigned rights = __ballot_sync(WARP, at < here.count && !is_left);
        const int taken = lane < 2 ? atomicAdd(cursors + lane, __popc(lane ? rights : lefts)) : 0;
        const int place = __shfl_sync(WARP, taken, !is_left) + __popc((is_left ? lefts : rights) & ((1u << lane) - 1));
        if (at < here.count) moved[place + (is_left ? 0 : counts[0])] = row;
      }
    }
  }
}
