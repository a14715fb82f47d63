// Each leaf's quantile of its rows' residuals: a radix select, from the keys' top byte down.
#define SELECTION i64 first_leaf, i64 shift, u64* counts, i64* prefix, i64* rank

constexpr int LINES = 2048;

// Most rows meet in a few cells, so the first cell to ask for a line is summed in shared memory.
KERNEL __launch_bounds__(512) count_digits(
    const double* __restrict__ leaf, const double* __restrict__ margin,
    const double* __restrict__ target, const double* __restrict__ weight, double unit, i64 rows,
    SELECTION, i64 leaves) {
  __shared__ int owners[LINES];
  __shared__ unsigned low[LINES], high[LINES];
  for (int line = threadIdx.x; line < LINES; line += blockDim.x)
    owners[line] = -1, low[line] = high[line] = 0;
  __syncthreads();
  FOR_EACH_ROW(row, rows) {
    const int place = (int)leaf[row] - (int)first_leaf;
    const i64 key = float_key(target[row] - margin[row]) >> shift;
    if (place < 0 || place >= leaves || (shift < 56 && key >> 8 != prefix[place])) continue;
    const int cell = place * 256 + (int)(shift == 56 ? key + 128 : key & 255);
    const u64 amount = weight ? (u64)ceil(weight[row] * unit) : 1;
    const int line = (cell * 0x9E3779B1u >> 16) % LINES;
    int owner = ((volatile int*)owners)[line];
    if (owner < 0) owner = atomicCAS(owners + line, -1, cell);
    if (owner >= 0 && owner != cell) {
      atomicAdd(counts + cell, amount);
    } else if (weight) {
      const unsigned part = amount, carry = atomicAdd(low + line, part) > ~part;
      atomicAdd(high + line, (unsigned)(amount >> 32) + carry);
    } else {
      atomicAdd(low + line, 1);
    }
  }
  __syncthreads();
  for (int line = threadIdx.x; line < LINES; line += blockDim.x)
    if (owners[line] >= 0) atomicAdd(counts + owners[line], (u64)high[line] << 32 | low[line]);
}

// A block for each leaf, and a thread for each digit.
KERNEL __launch_bounds__(256) choose_digits(SELECTION, double alpha, double factor, Node* nodes) {
  __shared__ i64 totals[8];
  const int place = blockIdx.x, digit = threadIdx.x;
  const i64 count = counts[place * 256 + digit], earlier_rank = rank[place];
  counts[place * 256 + digit] = 0;
  i64 total;
  const i64 before = block_prefix(count, totals, total);
  const i64 wanted = shift == 56 ? min(max((i64)ceil(alpha * total), 1LL), total) : earlier_rank;
  if (wanted <= before || wanted > before + count) return;
  const i64 key = shift == 56 ? digit - 128 : prefix[place] * 256 + digit;
  prefix[place] = key, rank[place] = wanted - before;
  const i64 bits = key >= 0 ? key << shift : (((u64)(key + 1) << shift) - 1) ^ LARGEST_KEY;
  const int number = first_leaf + place;
  (&nodes[number / 3].value)[number % 3] = factor * __longlong_as_double(bits);
}

KERNEL __launch_bounds__(512) add_by_leaf(
    double* __restrict__ leaf, i64 rows, const Node* __restrict__ nodes, double* __restrict__ margin) {
  FOR_EACH_ROW(row, rows) {
    const int number = leaf[row];
    margin[row] += (&nodes[number / 3].value)[number % 3];
    leaf[row] = 0;
  }
}
