// Split search. A warp scans one feature of one child; a lane takes up to eight consecutive bins.
// Without RESTRICTED the `Restrictions` are not read; BOUNDED and COUNTED each add to the scan.
// Without SHRUNK, reg_alpha is zero. With SHORT, a block takes a run of features and tallies short lists.
// VARIANTS RESTRICTED=0,1 BOUNDED=0,1 COUNTED=0,1 SHRUNK=1 SHORT=0,1
constexpr int BLOCK_FEATURES = 2, PADDED_BINS = 256 + 32;

struct Limits { double alpha, ridge, least, squares, hessians, lower, upper, direction; i64 least_rows; };
struct Best { double score; i64 left_g, left_h, g, h; int bin, missing_left; };

INLINE int padded(int bin) { return bin + (bin >> 3); }  // keeps the lanes' bins in distinct banks

INLINE int lane_bins(int bins) { return bins <= 32 ? 1 : bins <= 64 ? 2 : bins <= 128 ? 4 : 8; }

INLINE Limits limits_of(const double* scale, double reg_lambda, double reg_alpha, double least) {
  return {SHRUNK ? reg_alpha * scale[0] : 0.0, reg_lambda * scale[1], fmax(least * scale[1], 1.0), scale[2], scale[3]};
}

// `parent` is -1 for the root.
INLINE double2 bounds_of(const Node* nodes, int parent, int side, const double* scale, double max_step,
                         const int* directions, const Bounds* bounds) {
  if (!BOUNDED || parent < 0) {
    const double limit = BOUNDED ? max_step * scale[0] / scale[1] : -no_score();
    return make_double2(-limit, limit);
  }
  const Bounds above = bounds[parent];
  return child_bounds(above.lower, above.upper, above.middle, directions[nodes[parent].feature] * (2 * side - 1));
}

// Raises `score` to the warp's highest, and returns the lowest `order` of the lanes that had it.
INLINE int best_order(double& score, int order) {
#pragma unroll
  for (int distance = 16; distance; distance >>= 1) {
    const double other = __shfl_xor_sync(WARP, score, distance);
    const int other_order = __shfl_xor_sync(WARP, order, distance);
    if (other > score || (other == score && other_order < order)) score = other, order = other_order;
  }
  return order;
}

// The best prefix of the cells, in every lane. With `is_set`, they are sorted categories.
INLINE Best scan(const longlong2* cells, const int* counts, int bins, bool missing, const Limits& limits,
                 bool is_set = false) {
  const int lane = threadIdx.x & 31;
  const int each = lane_bins(bins), first = each * lane;
  const longlong2* const mine = cells + padded(first);
  const int* const my_counts = counts + padded(first);
  i64 own_g = 0, own_h = 0, own_rows = 0;
  unsigned filled = 0;
#pragma unroll
  for (int u = 0; u < 8; ++u) {
    if (u >= each) break;
    own_g += mine[u].x, own_h += mine[u].y, filled |= (mine[u].y != 0) << u;
    if (COUNTED) own_rows += my_counts[u];
  }
  const i64 prefix_g = warp_prefix(own_g), prefix_h = warp_prefix(own_h);
  const i64 g = __shfl_sync(WARP, prefix_g, 31), h = __shfl_sync(WARP, prefix_h, 31);
  const i64 prefix_rows = COUNTED ? warp_prefix(own_rows) : 0, rows = COUNTED ? __shfl_sync(WARP, prefix_rows, 31) : 0;
  const longlong2 extra = missing ? cells[padded(bins - 1)] : make_longlong2(0, 0);

  // The best of the lane's filled bins, with the missing values on one side.
  auto best_with = [&](int missing_left) {
    Best best = {no_score(), 0, 0, g, h, -1, 0};
    i64 left_g = prefix_g - own_g + missing_left * extra.x, left_h = prefix_h - own_h + missing_left * extra.y;
    i64 left_rows = prefix_rows - own_rows + (COUNTED && missing_left ? counts[padded(bins - 1)] : 0);
#pragma unroll 1
    for (unsigned due = filled; due; due &= due - 1) {
      const int u = __ffs(due) - 1;
      const longlong2 cell = mine[u];
      left_g += cell.x, left_h += cell.y;
      if (COUNTED) left_rows += my_counts[u];
      const double left = left_h, right = h - left_h;
      if (!(first + u < bins - 1 && left >= limits.least && right >= limits.least)) continue;
      if (COUNTED && min(left_rows, rows - left_rows) < limits.least_rows) continue;
      double score = BOUNDED ? bounded_score(left_g, left, g - left_g, right, limits.alpha, limits.ridge,
                                             limits.lower, limits.upper, limits.direction)
                     : SHRUNK ? split_score(left_g, left, g - left_g, right, limits.alpha, limits.ridge)
                              : plain_score(left_g, left, g - left_g, right, limits.ridge);
      if (is_set) score -= set_penalty(first + u + 1.0, bins, limits.squares, limits.hessians);
      if (score > best.score) best = {score, left_g, left_h, g, h, first + u, missing_left};
    }
    return best;
  };
  Best best = best_with(0);
  if (extra.y) {
    const Best other = best_with(1);
    if (other.score > best.score || (other.score == best.score && other.bin < best.bin)) best = other;
  }
  const int winner = best_order(best.score, lane);
  return {best.score, __shfl_sync(WARP, best.left_g, winner),
          __shfl_sync(WARP, best.left_h, winner), g, h, __shfl_sync(WARP, best.bin, winner),
          __shfl_sync(WARP, best.missing_left, winner)};
}

// Sorts the categories by gradient ratio, scans them, and gives the lane's byte of the mask.
__device__ __noinline__ Best scan_categories(longlong2* cells, int* counts, int bins, Limits limits, int& byte) {
  const int lane = threadIdx.x & 31;
  // A lane ranks bins lane, lane + 32 and so on, against those that the node has seen.
  const int turns = (bins + 31) / 32;
  double ratio[8];
  int present = 0, categories = 0, rank[8] = {};
#pragma unroll
  for (int u = 0; u < 8; ++u) {
    const longlong2 cell = u < turns ? cells[padded(32 * u + lane)] : make_longlong2(0, 0);
    ratio[u] = cell.y ? cell.x / (cell.y + limits.ridge) : 0;
    present |= (cell.y != 0) << u;
  }
#pragma unroll
  for (int turn = 0; turn < 8; ++turn)
#pragma unroll 1
    for (unsigned sources = __ballot_sync(WARP, present >> turn & 1); sources; sources &= sources - 1, ++categories) {
      const int source = __ffs(sources) - 1;
      const double other = __shfl_sync(WARP, ratio[turn], source);
#pragma unroll
      for (int u = 0; u < 8; ++u)
        if (u < 2 || turns > 2) rank[u] += turn < u || (turn == u && source < lane) ? other <= ratio[u] : other < ratio[u];
    }
  u64 ranks = 0;
#pragma unroll
  for (int u = 0; u < 8; ++u) ranks |= (u64)(rank[u] & 255) << 8 * u;
  const bool has_missing = cells[padded(bins - 1)].y;
  longlong2 own[8];
  int own_rows[8];
#pragma unroll
  for (int u = 0; u < 8; ++u) {
    own[u] = cells[padded(32 * u + lane)];
    if (COUNTED) own_rows[u] = counts[padded(32 * u + lane)];
  }
  __syncwarp();
#pragma unroll
  for (int u = 0; u < 8; ++u) {
    const int place = padded(ranks >> (8 * u) & 255);
    if (present >> u & 1) cells[place] = own[u];
    if (COUNTED && present >> u & 1) counts[place] = own_rows[u];
    if (32 * u + lane < categories) continue;
    cells[padded(32 * u + lane)] = make_longlong2(0, 0);
    if (COUNTED) counts[padded(32 * u + lane)] = 0;
  }
  __syncwarp();
  const Best best = scan(cells, counts, categories, false, limits, true);
  // Categories that the node has not seen go with the missing ones, or else the heavier side.
  const int missing_rank = __shfl_sync(WARP, ranks, (bins - 1) & 31) >> ((bins - 1) / 32 * 8) & 255;
  const bool absent_left = has_missing ? missing_rank <= best.bin : 2 * best.left_h > best.h;
  for (int u = 0; u < 8; ++u) {
    const bool left = present >> u & 1 ? (int)(ranks >> (8 * u) & 255) <= best.bin : absent_left;
    const unsigned word = __ballot_sync(WARP, left);
    if (lane >> 2 == u) byte = word >> (8 * (lane & 3)) & 255;
  }
  return best;
}

// Adds to a 64-bit shared word with 32-bit atomics, which are far faster.
INLINE void add_in_halves(i64* sum, i64 term) {
  const unsigned low = term, carry = atomicAdd((unsigned*)sum, low) + low < low;
  if (const unsigned high = (term >> 32) + carry) atomicAdd((unsigned*)sum + 1, high);
}

// Tallies a short list for the block's two features, whose codes start at `codes`.
INLINE void tally_list(const u8* codes, i64 row_bytes, const int* listed, const int2* low, const int2* high,
                       int count, longlong2 (*staged)[2][PADDED_BINS]) {
  for (int cell = threadIdx.x & 63; cell < PADDED_BINS; cell += 64) staged[threadIdx.x >> 6][0][cell] = make_longlong2(0, 0);
  __syncthreads();
#pragma unroll 1
  for (int at = threadIdx.x; at < count; at += blockDim.x) {
    const int row = listed[at], both = *(const u16*)(codes + row * row_bytes);
    const int2 words = low[at], rest = words.y < 0 ? high[row] : make_int2(0, 0);
#pragma unroll
    for (int feature = 0; feature < BLOCK_FEATURES; ++feature) {
      longlong2& cell = staged[feature][0][padded(both >> 8 * feature & 255)];
      add_in_halves(&cell.x, words.x + rest.x * (1LL << LOW_BITS));
      add_in_halves(&cell.y, (words.y & 0x7fffffff) + rest.y * (1LL << LOW_BITS));
    }
  }
  __syncthreads();
}

// One pair's histograms, and which of them to read and write.
struct Family { longlong2 *built, *parent, *built_kept, *rest_kept; bool has_parent, keeps_built, keeps_rest; };

// 64 threads hand `stage` each bin of one feature in the tallied child and in its sibling, and
// clear what was tallied. `tally` returns the child's cells, unless they are in `family.built`.
template <class Tally, class Stage>
INLINE void derive(const Family& family, const Feature& feature, bool is_searched, Tally tally, Stage stage) {
  const int first = threadIdx.x & 63, cell = feature.first_cell + first;
  const int filled = feature.bins - first, searched = is_searched ? filled : 0;
  const longlong2 zero = make_longlong2(0, 0);
  longlong2 part[4], whole[4];
#pragma unroll
  for (int u = 0; u < 4; ++u) whole[u] = 64 * u < searched * family.has_parent ? (family.parent + cell)[64 * u] : zero;
  if (const longlong2* const tallied = tally()) {
#pragma unroll
    for (int u = 0; u < 4; ++u) part[u] = tallied[padded(first) + padded(64 * u)];
  } else {
#pragma unroll
    for (int u = 0; u < 4; ++u) part[u] = 64 * u < filled ? (family.built + cell)[64 * u] : zero;
#pragma unroll
    for (int u = 0; u < 4; ++u) if (part[u].y) (family.built + cell)[64 * u] = zero;
  }
#pragma unroll
  for (int u = 0; u < 4; ++u) {
    whole[u].x -= part[u].x, whole[u].y -= part[u].y;
    stage(padded(first) + padded(64 * u), part[u], whole[u]);
  }
  if (family.keeps_built)
#pragma unroll
    for (int u = 0; u < 4; ++u) if (64 * u < searched) (family.built_kept + cell)[64 * u] = part[u];
  if (family.keeps_rest) {
    const bool moves = family.rest_kept != family.parent;
#pragma unroll
    for (int u = 0; u < 4; ++u) if (64 * u < searched && (moves || part[u].y)) (family.rest_kept + cell)[64 * u] = whole[u];
  }
}

// Lists of up to `short_rows` are not in `fresh`.
KERNEL __launch_bounds__(64 * BLOCK_FEATURES, BOUNDED || COUNTED ? 5 : SHORT ? 7 : 8) scan_features(
    longlong2* fresh, longlong2* pool, i64 cells, const Feature* features, i64 feature_count,
    const Pair* pairs, i64 first_child, i64 keep, const double* scale, double reg_lambda,
    double reg_alpha, double min_child_weight, const Node* nodes, Node* candidates,
    const bool* left_out, i64 tallies_all, double max_step, const int* directions, const Bounds* bounds,
    i64 least_rows, longlong2* fresh_counts, longlong2* pool_counts, i64 first, i64 all_features, i64 run,
    const u8* codes, i64 row_bytes, const int2* high, const int* listed, const int2* low,
    const Segment* segments, i64 short_rows) {
  __shared__ longlong2 staged[BLOCK_FEATURES][2][PADDED_BINS];
  __shared__ int counts[BLOCK_FEATURES][2][COUNTED ? PADDED_BINS : 1];
  const int t = threadIdx.x, lane = t & 31, side = t >> 5 & 1, own = t >> 6;
  if (!SHORT) run = BLOCK_FEATURES;
  const int start = blockIdx.x * (int)run, stop = min(start + (int)run, (int)feature_count);
  Feature next = features[min(start + own, stop - 1)];
  const Pair pair = pairs[blockIdx.y];
  const Segment list = SHORT ? segments[blockIdx.y] : Segment{};
  Limits limits = limits_of(scale, reg_lambda, reg_alpha, min_child_weight);
  const Node& parent = nodes[pair.parent];
  const int built_side = first_child && smaller_side(parent);
  if (first_child && parent.feature < 0) return;

  // A child too light to split is neither scanned nor kept.
  auto may_split = [&](int side) { return !first_child || (side ? parent.h - parent.left_h : parent.left_h) > 1.99 * limits.least; };
  auto family_in = [&](longlong2* fresh, longlong2* pool) {
    auto slot_of = [&](int side) { return pool + (side ? pair.slots[1] : pair.slots[0]) * cells; };
    return Family{fresh + blockIdx.y * cells, slot_of(0), slot_of(built_side), slot_of(!built_side), first_child != 0,
                  keep && may_split(built_side), keep && first_child && may_split(!built_side)};
  };
  const Family family = family_in(fresh, pool), family_rows = COUNTED ? family_in(fresh_counts, pool_counts) : family;
  const bool is_scanned = may_split(side);
  if (COUNTED) limits.least_rows = least_rows;
  if (BOUNDED) {
    const double2 range = bounds_of(nodes, first_child ? pair.parent : -1, side, scale, max_step, directions, bounds);
    limits.lower = range.x, limits.upper = range.y;
  }

  int index = start + own;
#pragma unroll 1
  do {
    Feature feature = next;
    if (SHORT) next = features[min(index + BLOCK_FEATURES, stop - 1)];
    const bool is_searched = index < stop && !(RESTRICTED && left_out[first + index]);
    if (index >= stop || (RESTRICTED && !tallies_all && !is_searched)) feature.bins = 0;
    if (RESTRICTED && !tallies_all && !__syncthreads_or(is_searched)) continue;
    auto tally = [&]() -> const longlong2* {
      if (SHORT) __syncthreads();  // the last turn's scans are done
      if (!SHORT || list.count > short_rows) return nullptr;
      tally_list(codes + index - own, row_bytes, listed + list.start, low + list.start, high, list.count, staged);
      return staged[own][0];
    };
    derive(family, feature, is_searched, tally,
           [&](int at, longlong2 built, longlong2 rest) { staged[own][0][at] = built, staged[own][1][at] = rest; });
    if (COUNTED)  // a bin's count matters only up to the limit, which fits 32 bits
      derive(family_rows, feature, is_searched, tally, [&](int at, longlong2 built, longlong2 rest) {
        counts[own][0][at] = min(built.y, least_rows), counts[own][1][at] = min(rest.y, least_rows);
      });
    __syncthreads();
    if (!is_searched || (side && !first_child)) continue;

    if (BOUNDED) limits.direction = directions[first + index];
    longlong2* const child = staged[own][side ^ built_side];
    int* const child_rows = counts[own][side ^ built_side];
    Best best;
    int byte = 0;
    if (!is_scanned) {
      best = {no_score(), 0, 0, side ? parent.g - parent.left_g : parent.left_g, side ? parent.h - parent.left_h : parent.left_h, -1};
    } else if (feature.kind == CATEGORICAL) {
      int chosen = 0;
      best = scan_categories(child, child_rows, feature.bins, limits, chosen);
      byte = chosen;
    } else {
      best = scan(child, child_rows, feature.bins, feature.kind == NUMERIC_WITH_MISSING, limits);
      byte = (1 << min(max(best.bin + 1 - 8 * lane, 0), 8)) - 1;
      if (best.missing_left && (feature.bins - 1) >> 3 == lane) byte |= 1 << ((feature.bins - 1) & 7);
    }
    Node& found = candidates[(2 * blockIdx.y + side) * all_features + first + index];
    ((u8*)found.mask)[lane] = byte;
    if (!lane) found.gain = best.score, found.bin = best.bin, found.g = best.g, found.h = best.h;
    if (!lane) found.left_g = best.left_g, found.left_h = best.left_h;
  } while (SHORT && (index += BLOCK_FEATURES) - own < stop);
}

// One block for each child: the best of the features that it may use becomes its record.
KERNEL choose_splits(const Node* candidates, i64 feature_count, const Pair* pairs, i64 first_child,
                     const double* scale, double reg_lambda, double reg_alpha, double gamma,
                     double min_child_weight, double learning_rate, Node* nodes, const i64* keys,
                     const Feature* tallied, i64 tree_features, i64 level_features, i64 node_features,
                     const i64* groups, i64 words, i64* paths, double max_step, const int* directions,
                     Bounds* bounds) {
  const int at = first_child + blockIdx.x, side = blockIdx.x & 1;
  const int parent = first_child ? pairs[blockIdx.x >> 1].parent : -1;
  const int previous = first_child ? nodes[parent].feature : -1;
  candidates += blockIdx.x * feature_count;
  double score = no_score();
  int best = -1;
  if (RESTRICTED && (previous >= 0 || !first_child)) {
    i64* const path = paths + at * (PATH_GROUPS + words);
    const i64* const above = paths + parent * (PATH_GROUPS + words);
    const i64 key = first_child ? stream(above[PATH_KEY], side) : stream(keys[2], ROOT_STREAM);
    const i64 depth = first_child ? above[PATH_DEPTH] + 1 : 0;
    const i64 level_key = stream(stream(keys[2], LEVEL_STREAM), depth);
    path[PATH_KEY] = key, path[PATH_DEPTH] = depth;
    for (int word = threadIdx.x; word < words; word += blockDim.x)
      path[PATH_GROUPS + word] = first_child ? above[PATH_GROUPS + word] & groups[previous * words + word] : -1;
    __syncthreads();
    for (int position = threadIdx.x; position < node_features; position += blockDim.x) {
      int place = position;
      if (node_features < level_features) place = feature_at(key, place, level_features);
      if (level_features < tree_features) place = feature_at(level_key, place, tree_features);
      const int feature = tallied[place].column;
      bool allowed = !first_child || feature == previous || !words;
      for (int word = 0; word < words; ++word)
        allowed |= (path[PATH_GROUPS + word] & groups[feature * words + word]) != 0;
      const double gain = candidates[feature].gain;
      if (allowed && (gain > score || (gain == score && feature < best))) score = gain, best = feature;
    }
  } else if (!RESTRICTED) {
#pragma unroll 4
    for (int feature = threadIdx.x; feature < feature_count; feature += blockDim.x) {
      const double gain = candidates[feature].gain;
      if (gain > score) score = gain, best = feature;
    }
  }
  const Limits limits = limits_of(scale, reg_lambda, reg_alpha, min_child_weight);
  const double g_unit = 1.0 / scale[0], h_unit = 1.0 / scale[1];  // exact: the scales are powers of two
  if (first_child && previous < 0) {
    nodes[at].feature = -1, nodes[at].left = 0;
    return;
  }
  best = best_order(score, best);
  if (blockDim.x > 32) {
    __shared__ double scores[32];
    __shared__ int bests[32];
    scores[threadIdx.x >> 5] = score, bests[threadIdx.x >> 5] = best;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    const int warp = threadIdx.x % (blockDim.x >> 5);
    score = scores[warp], best = best_order(score, bests[warp]);
  }
  Node node = candidates[best >= 0 ? best : RESTRICTED ? tallied[0].column : 0];
  const double alpha = limits.alpha, ridge = limits.ridge, unit = scale[1] * g_unit * learning_rate;
  const double2 range = bounds_of(nodes, parent, side, scale, max_step, directions, bounds);
  const i64 g = threadIdx.x == 0 ? node.g : threadIdx.x == 1 ? node.left_g : node.g - node.left_g;
  const i64 h = threadIdx.x == 0 ? node.h : threadIdx.x == 1 ? node.left_h : node.h - node.left_h;
  const double value = bounded_value(g, h, alpha, ridge, range.x, range.y);
  const double left = __shfl_sync(WARP, value, 1), right = __shfl_sync(WARP, value, 2);
  if (threadIdx.x) return;
  if (first_child) nodes[parent].left = at - side;
  if (BOUNDED) bounds[at] = {range.x, range.y, (left + right) / 2};
  const double own = BOUNDED ? score_at(value, g, h, alpha, ridge) : leaf_score(g, h, alpha, ridge);
  node.feature = node.gain > score_to_beat(own, gamma * scale[0] * h_unit * scale[0]) ? best : -1;
  node.gain = (node.gain - own) * g_unit * scale[1] * g_unit;
  node.left = 0, node.h_unit = h_unit;
  node.value = unit * value, node.left_value = unit * left, node.right_value = unit * right;
  nodes[at] = node;
}
