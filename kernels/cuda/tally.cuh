// Exact integer histograms of a slab of WIDTH columns, from 32-bit shared atomics.
//
// Shared memory is [bin][gradient or hessian][32 columns]; a narrower slab fills the columns with
// copies of itself. A lane takes CHUNK codes of a row, each lane in another order, so that the 32
// lanes always meet 32 banks. With CONSTANT, all rows have one hessian, and are counted instead.
// `add(column, bin, is_hessian, amount)` adds to the global histogram.
constexpr int WORDS = CHUNK / 4, LANES = WIDTH / CHUNK;
constexpr int GROUP = WORDS < 2 ? 1 : 2;  // words whose additions share one test for a wrap

// A shared cell holds the low 32 bits of a sum. Whoever wraps it adds 2^32 to the global cell.
INLINE unsigned empty_cell(int is_hessian) { return is_hessian ? 0 : 1u << 31; }  // gradients go both ways

INLINE void clear(unsigned* shared, int bins) {
  for (int cell = threadIdx.x; cell < 16 * (bins + 15 & ~15); cell += blockDim.x) {
    const unsigned empty = empty_cell(threadIdx.x & 8);
    ((uint4*)shared)[cell] = make_uint4(empty, empty, empty, empty);
  }
}

// A warp transposes 16 bins in place, and so adds consecutive words of one column at a time.
template <class Add> INLINE void flush(unsigned* shared, int bins, i64 hessian, Add add) {
  constexpr int ABREAST = 8;
  const int lane = threadIdx.x & 31, warp = threadIdx.x >> 5, warps = blockDim.x >> 5, tiles = (bins + 15) / 16;
  for (int part = warp; part < 4 * tiles; part += warps) {
    unsigned* const tile = shared + part / 4 * 1024;
    const int first = part % 4 * ABREAST;
    unsigned held[ABREAST];
#pragma unroll
    for (int u = 0; u < ABREAST; ++u) held[u] = tile[32 * lane + (lane ^ (first + u))];
    __syncwarp();
#pragma unroll
    for (int u = 0; u < ABREAST; ++u) tile[32 * (lane ^ (first + u)) + lane] = held[u];
  }
  __syncthreads();
  for (int part = warp; part < WIDTH / 4 * tiles; part += warps) {
    const int tile = part / (WIDTH / 4), first = part % (WIDTH / 4) * 4;
#pragma unroll
    for (int column = first; column < first + 4; ++column) {
      i64 sum = 0;
#pragma unroll
      for (int copy = 0; copy < 32; copy += WIDTH)
        sum += (i64)shared[1024 * tile + 32 * (column + copy) + lane] - empty_cell(lane & 1);
      if (CONSTANT && lane & 1) sum *= hessian;
      if (sum) add(column, 16 * tile + (lane >> 1), lane & 1, sum);
    }
  }
}

// A lane's order of the columns: step s takes its chunk's code s ^ order.
struct Tally {
  int order, first_column;
  unsigned near, far, word_offset[WORDS], byte_offset[4];

  INLINE Tally() {
    const int lane = threadIdx.x & 31;
    // A shuffle keeps these in registers, where the compiler would work them out at every turn.
    auto kept = [=](unsigned value) { return __shfl_sync(WARP, value, lane); };
    order = lane / (32 / CHUNK), first_column = CHUNK * (lane % (32 / CHUNK));
    near = kept(0x3210 ^ 0x1111 * (order & 7)), far = kept(order & 8 ? 0x7654 : 0x3210);
#pragma unroll
    for (int w = 0; w < WORDS; ++w) word_offset[w] = kept(4 * (first_column + (4 * w ^ order & 12)));
#pragma unroll
    for (int j = 0; j < 4; ++j) byte_offset[j] = kept(4 * (j ^ order & 3));
  }

  // A warp stays together: lanes that are not `inside` add zeros. `high()` gives the row's high words.
  template <class High, class Add>
  INLINE void operator()(unsigned* shared, unsigned* word, int2 terms, bool inside, High high, Add add) const {
#pragma unroll
    for (int bit = 1; bit < WORDS; bit *= 2)
#pragma unroll
      for (int w = 0; w < WORDS; ++w) {
        if (w & bit) continue;
        const unsigned a = word[w], b = word[w + bit], pick = bit == 1 ? near : far;
        word[w] = __byte_perm(a, b, pick), word[w + bit] = __byte_perm(b, a, pick);
      }
    if (WORDS == 1) word[0] = __byte_perm(word[0], 0, near);
    const bool has_high = inside && terms.y < 0;
    const int g = inside ? terms.x : 0;
    const unsigned h = !inside ? 0 : CONSTANT ? 1 : terms.y & 0x7fffffff, rise = max(g, 0), size = abs(g);

#pragma unroll
    for (int first = 0; first < WORDS; first += GROUP) {
      // An addition wrapped if the cell then (or for a negative term, before) is below the term's size.
      unsigned old_g[4 * GROUP], old_h[4 * GROUP], least_g = ~0u, least_h = ~0u;
#pragma unroll
      for (int u = 0; u < 4 * GROUP; ++u) {
        const int w = first + u / 4, j = u & 3;
        unsigned* const cell =
            (unsigned*)((char*)shared + byte_offset[j] + __byte_perm(word[w], word_offset[w], 0x5504 + 16 * j));
        old_g[u] = atomicAdd(cell, g), old_h[u] = atomicAdd(cell + 32, h);
        least_g = min(least_g, old_g[u] + rise);
        if (!CONSTANT) least_h = min(least_h, old_h[u] + h);
      }
      if (!__any_sync(WARP, least_g < size || least_h < h || has_high)) continue;

      unsigned wrapped = 0;
#pragma unroll
      for (int u = 0; u < 4 * GROUP; ++u) {
        if (old_g[u] + rise < size) wrapped |= 1 << 2 * u;
        if (!CONSTANT && old_h[u] + h < h) wrapped |= 2 << 2 * u;
      }
      for (unsigned due = has_high ? ~0u >> (32 - 8 * GROUP) : wrapped; due; due &= due - 1) {
        const unsigned bit = __ffs(due) - 1, is_hessian = bit & 1, step = 4 * first + bit / 2;
        const int code = __byte_perm(word[first], word[first + GROUP - 1], bit / 2) & 255;
        i64 more = (wrapped >> bit & 1) * (is_hessian || g > 0 ? 1LL << 32 : -(1LL << 32));
        if (has_high) more += ((const int*)high())[is_hessian] * (1LL << LOW_BITS);
        if (more) add((first_column + (step ^ order)) % WIDTH, code, is_hessian, more);
      }
      __syncwarp();
    }
  }
};
