// Exact TreeSHAP values; tours.py describes the method.
// A block takes a row a thread through one lap of one tree. All that a step needs but the row's
// code is the same for every row, so the block works it out once, for a batch of steps at a time.
// VARIANTS POINTS=4
constexpr int THREADS = 256, BATCH = THREADS / POINTS;

struct Batch {
  double2 terms[BATCH][POINTS][4];  // the slope and the ratio, by 2 * was inside + is inside
  uint2 allowed[BATCH][8];          // by the old condition and by the new
  double value[BATCH];
  int feature[BATCH];
};

KERNEL __launch_bounds__(THREADS) shap_sums(
    const u8* __restrict__ codes, i64 features, i64 rows, const unsigned* __restrict__ allowed,
    const double* __restrict__ shares, const int* __restrict__ steps, const i64* __restrict__ starts,
    const double* __restrict__ values, const double2* __restrict__ points, i64 laps, i64 columns,
    i64 outputs, double certain, u64* sums) {
  __shared__ Batch batch;
  const i64 lap = blockIdx.x % laps, job = blockIdx.x / laps;
  const i64 tree = job / columns, column = job % columns, stop = starts[tree + 1];
  const i64 row = blockIdx.y * (i64)THREADS + threadIdx.x;
  codes += row, sums += job % outputs * features * rows + row;
  double chance[POINTS], total[POINTS];
#pragma unroll
  for (int point = 0; point < POINTS; ++point) chance[point] = certain, total[point] = 0;
  int feature = -1, code = 0;
  i64 owed = 0;  // to `feature`: steps in a row often share one
  for (i64 first = starts[tree]; first < stop; first += BATCH) {
    const int count = min((i64)BATCH, stop - first);
    __syncthreads();
    if (const int at = threadIdx.x / POINTS, point = threadIdx.x % POINTS; at < count) {
      const int* step = steps + 3 * (first + at);
      const i64 old = step[1], next = step[2];
      const double t = points[lap * POINTS + point].x, weight = points[lap * POINTS + point].y;
      const double old_out = shares[old] * (1.0 - t), new_out = shares[next] * (1.0 - t);
      const double undo_in = 1.0 / (old_out + t), undo_out = 1.0 / old_out, new_in = new_out + t;
      const double old_slope = weight * (1.0 - shares[old]) * undo_in;
      const double new_slope = weight * (1.0 - shares[next]) * (1.0 / new_in);
      const double out_slope = -weight / (1.0 - t);
      double2* terms = batch.terms[at][point];
      terms[0] = make_double2(0.0, undo_out * new_out);
      terms[1] = make_double2(out_slope - new_slope, undo_out * new_in);
      terms[2] = make_double2(old_slope - out_slope, undo_in * new_out);
      terms[3] = make_double2(old_slope - new_slope, undo_in * new_in);
      for (int word = point; word < 8; word += POINTS)
        batch.allowed[at][word] = make_uint2(allowed[8 * old + word], allowed[8 * next + word]);
      if (!point) batch.feature[at] = step[0], batch.value[at] = values[next * columns + column];
    }
    __syncthreads();
    if (row >= rows) continue;
    for (int at = 0; at < count; ++at) {
      if (batch.feature[at] != feature) {
        if (owed) atomicAdd(sums + feature * rows, (u64)owed);
        feature = batch.feature[at], code = codes[feature * rows], owed = 0;
      }
      const uint2 words = batch.allowed[at][code >> 5];
      const int state = (words.x >> (code & 31) & 1) * 2 + (words.y >> (code & 31) & 1);
      const double value = batch.value[at];
      double credit = 0;
#pragma unroll
      for (int point = 0; point < POINTS; ++point) {
        const double2 term = batch.terms[at][point][state];
        credit += term.x * total[point];
        chance[point] *= term.y;
        total[point] += value * chance[point];
      }
      owed += (i64)credit;
    }
  }
  if (owed) atomicAdd(sums + feature * rows, (u64)owed);
}
