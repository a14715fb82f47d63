// The combustion energy and its gradient in one pass. The last block to finish adds up the
// blocks' shares in order, so the value is the same on every run.
__device__ double block_sum(double value) {
  __shared__ double sums[8];
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  __syncthreads();
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = value;
  __syncthreads();
  return sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7];
}

extern "C" __global__ void energy(const REAL* __restrict__ v, REAL* gradient, long long ny, long long nx,
                                  double across, double down, double source, double* shares,
                                  unsigned* finished, double* value) {
  double total = 0;
  for (long long row = blockIdx.x; row < ny; row += gridDim.x)
    for (long long column = threadIdx.x; column < nx; column += 256) {
      const long long at = row * nx + column;
      const double here = v[at], heat = source * exp(here);
      const double left = here - (column ? v[at - 1] : 0), right = here - (column + 1 < nx ? v[at + 1] : 0);
      const double above = here - (row ? v[at - nx] : 0), below = here - (row + 1 < ny ? v[at + nx] : 0);
      gradient[at] = across * (left + right) + down * (above + below) - heat;
      total += across / 2 * (left * left + (column + 1 < nx ? 0 : right * right)) +
               down / 2 * (above * above + (row + 1 < ny ? 0 : below * below)) - heat;
    }
  total = block_sum(total);
  bool is_last = false;
  if (threadIdx.x == 0) {
    shares[blockIdx.x] = total;
    __threadfence();
    is_last = atomicInc(finished, gridDim.x - 1) == gridDim.x - 1;
  }
  if (!__syncthreads_or(is_last)) return;
  total = 0;
  for (int block = threadIdx.x; block < gridDim.x; block += 256) total += __ldcg(shares + block);
  total = block_sum(total);
  if (threadIdx.x == 0) *value = total - source * (nx + ny + 1);
}
