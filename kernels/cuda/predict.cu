// Sums finished trees over binned rows. A thread takes one row down four trees abreast.
// With STAGED, its codes lie in shared memory as [word][thread], where lanes never share a bank.
// With SHARES, a leaf has `width` values, one for each output.
// VARIANTS STAGED=0,1 CATEGORIES=0,1 SHARES=0,1
constexpr int THREADS = 256, ABREAST = 4;

KERNEL __launch_bounds__(THREADS) predict(
    const unsigned* __restrict__ codes, i64 row_words, i64 rows, const uint2* __restrict__ nodes,
    const double* __restrict__ values, const int* __restrict__ mask_of,
    const unsigned* __restrict__ masks, const int2* __restrict__ roots,
    const int* __restrict__ starts, i64 width, double* margins) {
  extern __shared__ int shared[];
  const i64 row = blockIdx.x * (i64)THREADS + threadIdx.x;
  if (row >= rows) return;
  codes += row * row_words;
  if (STAGED)
    for (int word = 0; word < row_words; ++word) shared[word * THREADS + threadIdx.x] = codes[word];
  double sum = margins[blockIdx.y * rows + row];
  const int stop = starts[blockIdx.y + 1];
  for (int tree = starts[blockIdx.y]; tree < stop; tree += ABREAST) {
    unsigned at[ABREAST];
    int depth = 0;
#pragma unroll
    for (int u = 0; u < ABREAST; ++u) {
      const int2 root = roots[min(tree + u, stop - 1)];
      at[u] = root.x, depth = max(depth, root.y);
    }
    for (; depth; --depth)
#pragma unroll
      for (int u = 0; u < ABREAST; ++u) {
        const uint2 node = nodes[at[u]];
        const unsigned feature = node.y >> 16;
        const int code = STAGED ? ((const u8*)(shared + threadIdx.x))[(feature & ~3) * THREADS + (feature & 3)]
                                : ((const u8*)codes)[feature];
        int right = ((code + (node.y >> 8)) & 255) > (node.y & 255);
        if (CATEGORIES && mask_of[at[u]] >= 0) right = goes_right(masks + 8LL * mask_of[at[u]], code);
        at[u] = node.x + right;
      }
#pragma unroll
    for (int u = 0; u < ABREAST; ++u)
      if (!SHARES && tree + u < stop) sum += values[at[u]];
    for (int output = 0; SHARES && output < width; ++output) {
      sum = margins[output * rows + row];
#pragma unroll
      for (int u = 0; u < ABREAST; ++u)
        if (tree + u < stop) sum += values[at[u] * width + output];
      margins[output * rows + row] = sum;
    }
  }
  if (!SHARES) margins[blockIdx.y * rows + row] = sum;
}
