// The passes of L-BFGS-B over vectors of REAL. Every sum is float64 and runs in a fixed order:
// blocks write partial results, which `fold` combines.
// VARIANTS REAL=float,double
// VARIANTS room=tallywood.kernels.lbfgsb:room hitting_time=tallywood.kernels.lbfgsb:hitting_time
// VARIANTS segment_minimum=tallywood.kernels.lbfgsb:segment_minimum
template <int BYTES> struct Unsigned { typedef u64 Type; };
template <> struct Unsigned<4> { typedef unsigned Type; };
typedef Unsigned<sizeof(REAL)>::Type Index;  // as wide as REAL, so that a spare vector holds them

constexpr int MAXIMA = 3, THREADS = 256, SURVEY_TILE = 256, REGROUP_TILE = 4 * THREADS;
#define NEVER __longlong_as_double(0x7ffLL << 52)

struct State {
  const REAL *x, *gradient;
  REAL *trial, *trial_gradient;
  i64 oldest, pairs;
  const REAL *lowers, *uppers;
  u8* free;
  REAL* history;
  double* partial;
  i64 size, stride, slots, lower_mask, upper_mask;  // a mask of zero shares one bound among all

  INLINE double lower(i64 at) const { return __ldg(lowers + (at & lower_mask)); }
  INLINE double upper(i64 at) const { return __ldg(uppers + (at & upper_mask)); }
  INLINE REAL* y(int pair) const {
    return history + 2 * stride * (oldest + pair < slots ? oldest + pair : oldest + pair - slots);
  }
  INLINE REAL* s(int pair) const { return y(pair) + stride; }
  INLINE const REAL* row(int at) const { return at < pairs ? y(at) : s(at - pairs); }
  INLINE double breakpoint(i64 at) const {
    const double speed = -__ldg(gradient + at);
    return (REAL)hitting_time(room(__ldg(x + at), speed, lower(at), upper(at)), speed);
  }
};

// Even a NaN lands inside.
INLINE double into_box(double value, double low, double high) { return fmin(fmax(value, low), high); }
INLINE double combine(double a, double b, bool largest) { return largest ? fmax(a, b) : a + b; }

INLINE double warp_total(double value, bool largest = false) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2)
    value = combine(value, __shfl_xor_sync(WARP, value, distance), largest);
  return value;
}

// The first MAXIMA values are maximised over the block, and the others summed.
template <int COUNT> INLINE void write_totals(const double (&values)[COUNT], double* out) {
  __shared__ double totals[16][COUNT];
#pragma unroll
  for (int at = 0; at < COUNT; ++at) {
    const double total = warp_total(values[at], at < MAXIMA);
    if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32][at] = total;
  }
  __syncthreads();
  if (threadIdx.x >= COUNT) return;
  double total = totals[0][threadIdx.x];
  for (int warp = 1; warp < blockDim.x / 32; ++warp)
    total = combine(total, totals[warp][threadIdx.x], threadIdx.x < MAXIMA);
  out[threadIdx.x] = total;
}

// A warp for each column of partial[blocks][gridDim.x].
KERNEL fold(const double* __restrict__ partial, i64 blocks, i64 maxima, double* out) {
  const bool largest = blockIdx.x < maxima;
  double total = largest ? -NEVER : 0.0;
#pragma unroll 8
  for (i64 block = threadIdx.x; block < blocks; block += 32)
    total = combine(total, partial[block * gridDim.x + blockIdx.x], largest);
  total = warp_total(total, largest);
  if (threadIdx.x == 0) out[blockIdx.x] = total;
}

// The block stages a tile's four probes, then each warp multiplies one pair by them, the newest
// first. Pairs beyond one block's warps go to further blocks along y, which write no vector.
KERNEL __launch_bounds__(512, 2) survey(const State state, const REAL* __restrict__ given, double step) {
  __shared__ double probes[4][SURVEY_TILE];
  constexpr int BATCH = 4;
  const int lane = threadIdx.x % 32, pairs = state.pairs;
  const int pair = pairs - (int)(blockIdx.y * (blockDim.x / 32) + threadIdx.x / 32);
  double totals[6] = {0, -NEVER, 0, 0, 0, 0}, products[8] = {};
  for (i64 first = blockIdx.x * (i64)SURVEY_TILE; first < state.size; first += gridDim.x * (i64)SURVEY_TILE) {
    const int count = min(state.size - first, (i64)SURVEY_TILE);
    for (int slot = threadIdx.x; slot < count; slot += blockDim.x) {
      const i64 at = first + slot;
      const double g = given[at], old = state.gradient[at], s = state.s(pairs)[at], x = state.trial[at];
      const bool was_free = state.free[at];
      const double distance = room(x, -g, state.lower(at), state.upper(at));
      const double time = (REAL)hitting_time(distance, g), y = (REAL)((g - old) / step);
      const double descent = time > 0 ? -g : 0.0;
      if (blockIdx.y == 0) state.trial_gradient[at] = g, state.y(pairs)[at] = y;
      totals[0] = fmax(totals[0], fmin(distance, fabs(g)));
      if (time > 0) totals[1] = fmax(totals[1], -time);
      if ((time > 0) != was_free) totals[2] = 1;
      totals[3] += g * s, totals[4] += descent * descent, totals[5] += y * y;
      probes[0][slot] = descent, probes[3][slot] = was_free ? y : 0.0;
      probes[1][slot] = was_free ? s : 0.0, probes[2][slot] = was_free ? 0.0 : s;
    }
    __syncthreads();
    if (pair >= 0) {
      const REAL *ys = state.y(pair) + first, *ss = ys + state.stride;
      for (int slot = lane; slot < count; slot += 32 * BATCH) {
        REAL y[BATCH], s[BATCH];
#pragma unroll
        for (int u = 0; u < BATCH; ++u)
          if (slot + 32 * u < count) y[u] = ys[slot + 32 * u], s[u] = ss[slot + 32 * u];
#pragma unroll
        for (int u = 0; u < BATCH; ++u) {
          if (slot + 32 * u >= count) break;
#pragma unroll
          for (int probe = 0; probe < 4; ++probe) {
            const double factor = probes[probe][slot + 32 * u];
            products[probe] = fma((double)y[u], factor, products[probe]);
            products[4 + probe] = fma((double)s[u], factor, products[4 + probe]);
          }
        }
      }
    }
    __syncthreads();
  }
  double* const out = state.partial + blockIdx.x * (6 + 8 * (state.pairs + 1));
#pragma unroll
  for (int at = 0; at < 8; ++at) {
    const double total = warp_total(products[at]);
    if (lane == 0 && pair >= 0) out[6 + 8 * pair + at] = total;
  }
  if (blockIdx.y == 0) write_totals(totals, out);
}

// `Path` as the host sends it, behind two results. F^-1 W d and F^-1 follow.
struct Walk { u64 count, minimum; double theta, dd, least; };

// Lists the near breakpoints, in any order.
KERNEL select_near(const State state, double horizon, Walk* walk, REAL* times, Index* indices) {
  FOR_EACH_ROW(at, state.size) {
    const double time = state.breakpoint(at);
    if (time > 0 && time <= horizon) {
      const u64 place = atomicAdd(&walk->count, 1ULL);
      times[place] = time, indices[place] = at;
    }
  }
}

// Merges `ways` sorted runs of `width` at a time, by (time, index): each item counts those before it.
// Like `walk_path`, it does nothing if there are more breakpoints than the host has provided for.
KERNEL merge(const Walk* walk, i64 capacity, i64 width, i64 ways, const REAL* __restrict__ times,
             const Index* __restrict__ indices, REAL* merged_times, Index* merged_indices) {
  const i64 count = walk->count;
  if (count > capacity) return;
  FOR_EACH_ROW(at, count) {
    const REAL time = times[at];
    const Index index = indices[at];
    const auto is_before = [&](i64 other) {
      return (times[other] < time) | ((times[other] == time) & (indices[other] < index));
    };
    const i64 first = at - at % (width * ways), last = min(first + width * ways, count);
    i64 place = first;
    if (width == 1) {
#pragma unroll 8
      for (i64 other = first; other < last; ++other) place += is_before(other);
    } else {
      for (i64 run = first; run < last; run += width) {
        i64 low = run, high = min(run + width, last);
        while (low < high) {
          const i64 middle = (low + high) / 2;
          if (is_before(middle)) low = middle + 1; else high = middle;
        }
        place += low - run;
      }
    }
    merged_times[place] = time, merged_indices[place] = index;
  }
}

// Each block, of one warp, takes `span` sorted breakpoints. Its running sums are, for each row,
// F^-1 W d and F^-1 W a, and last d'd. The first launch finds each span's own share of them; the
// second starts from those of the earlier spans, and tests every segment for a minimum.
KERNEL walk_path(const State state, Walk* walk, const REAL* __restrict__ times,
                 const Index* __restrict__ indices, i64 capacity, i64 span, i64 searching) {
  extern __shared__ double sums[];
  const i64 count = walk->count;
  if (count > capacity || (blockIdx.x + !searching) * span >= count) return;
  const int lane = threadIdx.x, rows = 2 * state.pairs, width = 2 * rows + 1;
  const double *descent = (const double*)(walk + 1), *inverse = descent + rows;
  for (int at = lane; at < width; at += 32) {
    double sum = 0;
    if (searching) {
      sum = at < rows ? descent[at] : at == 2 * rows ? walk->dd : 0.0;
#pragma unroll 8
      for (i64 block = 0; block < blockIdx.x; ++block) sum += state.partial[block * width + at];
    }
    sums[at] = sum;
  }
  __syncwarp();
  const auto running = [&](int at, double term) {
    const double sum = sums[at] + warp_prefix(term);
    __syncwarp();
    if (lane == 31) sums[at] = sum;
    return sum;
  };
  const i64 last = min((blockIdx.x + 1) * span, count);
  for (i64 first = blockIdx.x * span; first < last; first += 32) {
    const i64 rank = min(first + lane, last - 1), index = indices[rank];
    const double time = times[rank], g = first + lane < last ? state.gradient[index] : 0.0;
    const double dd = running(2 * rows, -g * g);
    double dd_history = 0, da = 0;
    // Last row first: it reads the whole column in one go, and the others find it in the cache.
    for (int row = rows - 1; row >= 0; --row) {
      double share = 0;
#pragma unroll 8
      for (int other = 0; other <= row; ++other)
        share = fma(__ldg(inverse + (i64)row * rows + other), (double)__ldg(state.row(other) + index), share);
      const double along = running(row, g * share), moved = running(rows + row, -g * share * time);
      const double weight = row < state.pairs ? -along : along;
      dd_history += weight * along, da += weight * moved;
    }
    __syncwarp();
    if (!searching) continue;
    const double minimum = fmax(time, segment_minimum(dd, dd_history, da, walk->theta, walk->least));
    const bool found = first + lane < last && (rank + 1 == count || minimum < times[rank + 1]);
    if (found) atomicMin(&walk->minimum, (u64)__double_as_longlong(minimum));
    if (__any_sync(WARP, found)) return;
  }
  if (!searching)
    for (int at = lane; at < width; at += 32) state.partial[blockIdx.x * (i64)width + at] = sums[at];
}

// Lists a tile's variables that matter, in order, and stages `batch` of their columns at a time,
// each followed by g, bound - x and the change in freedom. A thread owns some cells of the sums.
KERNEL __launch_bounds__(THREADS) regroup(const State state, double cauchy_time, i64 batch) {
  extern __shared__ double staged[];
  __shared__ int warp_counts[32];
  __shared__ short listed[REGROUP_TILE];
  __shared__ signed char signs[REGROUP_TILE];
  const int rows = 2 * state.pairs, width = rows + 3, cells = (rows + 2) * rows;
  double* const out = state.partial + blockIdx.x * (i64)cells;
  for (int cell = threadIdx.x; cell < cells; cell += THREADS) out[cell] = 0;
  for (i64 first = blockIdx.x * (i64)REGROUP_TILE; first < state.size; first += gridDim.x * (i64)REGROUP_TILE) {
    int matters = 0, sign[4];
    double times[4];
#pragma unroll
    for (int u = 0; u < 4; ++u) {
      const i64 at = min(first + u * THREADS + threadIdx.x, state.size - 1);
      sign[u] = state.free[at], times[u] = state.breakpoint(at);
    }
#pragma unroll
    for (int u = 0; u < 4; ++u) {
      const i64 at = first + u * THREADS + threadIdx.x;
      if (at >= state.size) break;
      const bool is_free = times[u] > cauchy_time;
      sign[u] = is_free - sign[u];
      if (sign[u]) state.free[at] = is_free;
      if (sign[u] || (times[u] > 0 && !is_free)) matters |= 1 << u;
    }
    if (!rows || !__syncthreads_or(matters)) continue;
    int count, place = block_prefix(__popc(matters), warp_counts, count);
#pragma unroll
    for (int u = 0; u < 4; ++u)
      if (matters >> u & 1) listed[place] = u * THREADS + threadIdx.x, signs[place++] = sign[u];
    for (int done = 0; done < count; done += batch) {
      const int items = min(count - done, (int)batch);
      __syncthreads();
#pragma unroll 4
      for (int at = threadIdx.x; at < items * rows; at += THREADS) {
        const int item = at % items, row = at / items;
        staged[item * width + row] = __ldg(state.row(row) + first + listed[done + item]);
      }
      for (int item = threadIdx.x; item < items; item += THREADS) {
        const i64 at = first + listed[done + item];
        const double time = state.breakpoint(at);
        const double pull = time > 0 && time <= cauchy_time ? state.gradient[at] : 0.0;
        double* const tail = staged + item * width + rows;
        tail[0] = pull, tail[1] = -pull * fmin(time, cauchy_time), tail[2] = signs[done + item];
      }
      __syncthreads();
      for (int cell = threadIdx.x; cell < cells; cell += THREADS) {
        const int row = cell / rows, other = cell % rows;
        double sum = 0;
#pragma unroll 4
        for (int item = 0; item < items; ++item) {
          const double* const column = staged + item * width;
          sum = fma(row < rows ? column[row] * column[rows + 2] : column[row], column[other], sum);
        }
        out[cell] += sum;
      }
    }
  }
}

KERNEL __launch_bounds__(THREADS) aim(const State state, REAL* copy, const double* __restrict__ weights,
                                      double theta, double cauchy_time, double fraction) {
  const int pairs = state.pairs;
  double totals[5] = {0, -NEVER, -1, 0, 0};
  FOR_EACH_ROW(at, state.size) {
    const double x = state.x[at], g = state.gradient[at], low = state.lower(at), high = state.upper(at);
    double target = g > 0 ? low : g < 0 ? high : x;
    if (state.free[at]) {
      double combined = 0;
#pragma unroll 4
      for (int pair = 0; pair < pairs; ++pair) {
        const REAL* const y = state.y(pair) + at;
        combined = fma(weights[pair], (double)__ldg(y), combined);
        combined = fma(weights[pairs + pair], (double)__ldg(y + state.stride), combined);
      }
      const double wanted = x + (combined - g) / theta, cauchy = into_box(x - cauchy_time * g, low, high);
      target = into_box(wanted, low, high);
      const double allowed = target != wanted ? (target - cauchy) / (wanted - cauchy) : 1.0;
      totals[2] = fmax(totals[2], -allowed);
      if (allowed > fraction) target = into_box(cauchy + fraction * (wanted - cauchy), low, high);
    }
    const double move = (REAL)((REAL)target - x), distance = room(x, move, low, high);
    state.trial[at] = copy[at] = target, state.s(pairs)[at] = move;
    if (move != 0 && distance < NEVER) totals[1] = fmax(totals[1], -hitting_time(distance, move));
    totals[0] = fmax(totals[0], fabs(move));
    totals[3] += g * move, totals[4] += move * move;
  }
  write_totals(totals, state.partial + 5 * blockIdx.x);
}

KERNEL advance(const State state, REAL* copy, double step) {
  FOR_EACH_ROW(at, state.size) {
    const double wanted = state.x[at] + step * state.s(state.pairs)[at];
    state.trial[at] = copy[at] = into_box(wanted, state.lower(at), state.upper(at));
  }
}
