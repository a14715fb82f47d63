// Copies the tallied columns into rows of their own. A warp turns WIDTH columns of 128 rows round,
// and CHUNKS warps lie side by side, so that both loads and stores cover whole cache lines.
// VARIANTS WIDTH=8,16 CHUNKS=1,8
constexpr int THREADS = 256, TILE = 4 * THREADS / CHUNKS;

struct __align__(WIDTH) Chunk { unsigned word[WIDTH / 4]; };

// The codes of four rows, of which `left` exist. A column may start at any byte.
INLINE unsigned four_codes(const u8* at, int left) {
  const int skew = (u64)at & 3;
  const unsigned* const words = (const unsigned*)(at - skew);
  const unsigned first = left > 0 ? words[0] : 0, second = skew && left > 4 - skew ? words[1] : 0;
  return __byte_perm(first, second, 0x3210 + 0x1111 * skew);
}

KERNEL __launch_bounds__(THREADS, 4) pick_codes(const u8* __restrict__ columns, i64 rows, const Feature* __restrict__ tallied,
                                                i64 count, Chunk* __restrict__ out, i64 row_chunks) {
  __shared__ Chunk staged[THREADS / CHUNKS][4 * CHUNKS + 1];  // four rows, and a gap that spreads the banks
  const int t = threadIdx.x, groups = (row_chunks + CHUNKS - 1) / CHUNKS;
  const int first_chunk = blockIdx.x % groups * CHUNKS, first_row = blockIdx.x / groups * TILE;
  const int chunk = t / (THREADS / CHUNKS), quad = t % (THREADS / CHUNKS), row = first_row + 4 * quad;
  const int own = (first_chunk + chunk) * WIDTH + t % WIDTH, column = own < count ? tallied[own].column : -1;
  unsigned held[WIDTH];
#pragma unroll
  for (int u = 0; u < WIDTH; ++u) {
    const int source = __shfl_sync(WARP, column, u);
    held[u] = four_codes(columns + source * rows + row, source < 0 ? 0 : rows - row);
  }
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    Chunk turned;
#pragma unroll
    for (int w = 0; w < WIDTH / 4; ++w)
      turned.word[w] = __byte_perm(__byte_perm(held[4 * w], held[4 * w + 1], 0x40 + 0x11 * j),
                                   __byte_perm(held[4 * w + 2], held[4 * w + 3], 0x40 + 0x11 * j), 0x5410);
    staged[quad][j * CHUNKS + chunk] = turned;
  }
  __syncthreads();
#pragma unroll
  for (int at = t; at < 4 * THREADS; at += THREADS) {
    const int target = first_row + at / CHUNKS, place = first_chunk + at % CHUNKS;
    if (target < rows && place < row_chunks) out[target * row_chunks + place] = staged[at / (4 * CHUNKS)][at % (4 * CHUNKS)];
  }
}
