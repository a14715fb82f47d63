// Exact integer histograms from 32-bit shared atomics. Compiled for each slab WIDTH, and with
// LISTED 0 for the root. A block tallies one slab of features over its share of the rows.
//
// Shared memory is [gradient or hessian][bin][32 columns]. WIDTH / 4 lanes share a row, and each
// of a warp's four groups of eight lanes starts at another byte of its word, so that the 32 lanes
// always meet 32 banks. A narrower slab fills the columns with copies of itself.
// With `gathered`, the codes lie at the rows' list positions.
// With PICKED, each of the features names its column, and a lane loads its four bytes singly.
// With PACKED, a byte is tallied as one code of 256, which the flush takes apart into two of 16.
// No feature has more than BINS bins.
// VARIANTS WIDTH=8,16,32 LISTED=0,1 PICKED=0,1 PACKED=0,1 BINS=64,256
constexpr bool JOINT = PACKED && !PICKED;
constexpr int THREADS = 1024, LANES = WIDTH / 4, ROWS = THREADS / LANES, UNROLL = PICKED ? 2 : 4;
constexpr int PLANE = (JOINT ? 256 : BINS) * 32;

// A shared cell stands for a number in [-2^30, 3 * 2^30), and a term is below 2^30 in size. So
// only an addition that finds the sign bit set can have wrapped, and one test covers eight.
// Gradients, which go both ways, start mid-range.
constexpr int GRADIENT_START = 1 << 30;

INLINE i64 decode(int cell) { return (i64)((unsigned)cell + (1u << 30)) - (1 << 30); }

// Empties a cell that nears its limit, and returns what it held, with any wrap-around undone.
INLINE i64 drain(int* cell, int start, int before, int term) {
  const i64 lost = decode(before) + term - decode((unsigned)before + (unsigned)term);
  return lost + decode(atomicExch(cell, start)) - start;
}

struct Batch { unsigned word[UNROLL][PICKED ? 4 : 1]; int2 low[UNROLL]; };

KERNEL __launch_bounds__(THREADS, 1) histogram(
    const unsigned* __restrict__ codes, i64 row_words, i64 rows,
    const Feature* __restrict__ features, i64 feature_count, const int2* __restrict__ low,
    const int2* __restrict__ high, const int* __restrict__ listed, i64 gathered,
    const Segment* __restrict__ segments, i64 pairs, u64* out, i64 cells) {
  extern __shared__ int shared[];
  const int t = threadIdx.x, first_feature = blockIdx.x * WIDTH;
  const int first_column = 4 * (t & 7), turn = t >> 3 & 3;
  int picked[4];
#pragma unroll
  for (int j = 0; j < 4 * PICKED; ++j)
    picked[j] = features[min(first_feature + 4 * (t % LANES) + ((j + turn) & 3), (int)feature_count - 1)].column;
  if (!PICKED) codes += blockIdx.x * LANES + t % LANES;

  const Segment whole = {0, (int)rows, 0, (int)rows + FLUSH_ROWS};
  const Segment last = LISTED ? segments[pairs - 1] : whole;
  const int total = last.before + last.cost;
  const int share = max((total + (int)gridDim.y - 1) / (int)gridDim.y, FLUSH_ROWS + FLUSH_ROWS / 2);
  const int share_start = blockIdx.y * share, share_stop = min(share_start + share, total);
  if (share_start >= total) return;

  auto clear = [&] {
    for (int cell = t; cell < 2 * PLANE; cell += THREADS) shared[cell] = cell < PLANE ? GRADIENT_START : 0;
  };
  clear();
  int pair = __syncthreads_count(LISTED && t < pairs && segments[t].before + segments[t].cost <= share_start);

  for (; pair < pairs; ++pair) {
    const Segment segment = LISTED ? segments[pair] : whole;
    if (segment.before >= share_stop) break;
    const int begin = segment.start + max(share_start - segment.before, 0);
    const int end = segment.start + min(share_stop - segment.before, segment.count);
    if (begin >= end) continue;
    u64* const sums = out + pair * cells * 2;

    // Loads run two turns ahead of the atomics: first the row numbers, then their codes.
    int row[UNROLL];
    Batch next;
    auto load_rows = [&](int at) {
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        row[u] = min(at + u * ROWS, end - 1);
        if (LISTED && !gathered) row[u] = listed[row[u]];
      }
    };
    auto load_batch = [&](int at) {
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        const unsigned* const words = codes + (u64)(unsigned)row[u] * (unsigned)row_words;
#pragma unroll
        for (int j = 0; j < (PICKED ? 4 : 1); ++j) next.word[u][j] = PICKED ? ((const u8*)words)[picked[j] >> PACKED] : *words;
        next.low[u] = low[min(at + u * ROWS, end - 1)];
      }
    };
    int at = begin + t / LANES;
    load_rows(at);
    load_batch(at);
    load_rows(at + UNROLL * ROWS);
    for (; at < end; at += UNROLL * ROWS) {
      const Batch now = next;
      load_batch(at + UNROLL * ROWS);
      load_rows(at + 2 * UNROLL * ROWS);
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        if (at + u * ROWS >= end) break;
        const int g = now.low[u].x, h = now.low[u].y & 0x7fffffff;
        int old_g[4], old_h[4], signs = now.low[u].y;
        auto code_at = [&](int j) {
          if (PICKED && PACKED) return (int)(now.word[u][j * PICKED] >> 4 * (picked[j] & 1) & 15);
          return (int)(PICKED ? now.word[u][j * PICKED] : __byte_perm(now.word[u][0], 0, 0x4440 | ((j + turn) & 3)));
        };
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          int* const cell = shared + first_column + ((j + turn) & 3) + 32 * code_at(j);
          old_g[j] = atomicAdd(cell, g);
          old_h[j] = atomicAdd(cell + PLANE, h);
          signs |= old_g[j] | old_h[j];
        }
        if (signs >= 0) continue;
        int2 rest = make_int2(0, 0);
        if (now.low[u].y < 0) rest = high[LISTED ? listed[at + u * ROWS] : at + u * ROWS];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if ((old_g[j] | old_h[j] | now.low[u].y) >= 0) continue;
          const int column = first_column + ((j + turn) & 3), feature = first_feature + column % WIDTH;
          int* const cell = shared + column + 32 * code_at(j);
          i64 more_g = rest.x * (1LL << LOW_BITS), more_h = rest.y * (1LL << LOW_BITS);
          if (old_g[j] < 0) more_g += drain(cell, GRADIENT_START, old_g[j], g);
          if (old_h[j] < 0) more_h += drain(cell + PLANE, 0, old_h[j], h);
#pragma unroll
          for (int half = 0; half <= JOINT; ++half) {
            const int own = JOINT ? 2 * feature + half : feature, bin = JOINT ? code_at(j) >> 4 * half & 15 : code_at(j);
            if (own >= feature_count) continue;
            u64* const sum = sums + 2 * (features[own].first_cell + bin);
            if (more_g) atomicAdd(sum, (u64)more_g);
            if (more_h) atomicAdd(sum + 1, (u64)more_h);
          }
        }
      }
    }
    __syncthreads();

    if (JOINT) {  // a thread sums the sixteen cells of one bin of one feature
      const int column = t & 31, bin = t >> 5 & 15, half = t >> 9, feature = 2 * (first_feature + column) + half;
#pragma unroll 1
      for (int plane = 0; plane < 2; ++plane) {
        const int* const first = shared + plane * PLANE + 32 * (bin << 4 * half) + column;
        i64 value = plane ? 0 : -16LL * GRADIENT_START;
#pragma unroll 4
        for (int other = 0; other < 16; ++other) value += decode(first[32 * (other << 4 * !half)]);
#pragma unroll
        for (int copy = WIDTH; copy < 32; copy *= 2) value += __shfl_xor_sync(WARP, value, copy);
        if (value && column < WIDTH && feature < feature_count)
          atomicAdd(sums + 2 * (features[feature].first_cell + bin) + plane, (u64)value);
      }
      __syncthreads();
      clear();
      __syncthreads();
      continue;
    }

    // Four lanes flush one 32-byte sector: two bins of a feature. They read their four columns
    // in rotated order, again to meet 32 banks.
    const int item = t & 3, quad = 4 * (t >> 2 & 7), start = item & 1 ? 0 : GRADIENT_START;
    int first_cell[4];
#pragma unroll
    for (int j = 0; j < 4; ++j)
      first_cell[j] = quad < WIDTH && first_feature + quad + j < feature_count
                          ? features[first_feature + quad + j].first_cell : -1;
#pragma unroll 1
    for (int bin = 2 * (t >> 5) + (item >> 1); bin < BINS; bin += THREADS / 16) {
      int held[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        int* const cell = shared + (item & 1) * PLANE + 32 * bin + quad + ((j + item) & 3);
        held[j] = *cell;
        *cell = start;
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int from = (j - item) & 3;
        i64 value = decode(from & 2 ? (from & 1 ? held[3] : held[2]) : (from & 1 ? held[1] : held[0])) - start;
#pragma unroll
        for (int copy = WIDTH; copy < 32; copy *= 2) value += __shfl_xor_sync(WARP, value, copy);
        if (value && first_cell[j] >= 0) atomicAdd(sums + 2 * (first_cell[j] + bin) + (item & 1), (u64)value);
      }
    }
    __syncthreads();
  }
}
