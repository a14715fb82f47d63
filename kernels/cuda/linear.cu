// A linear model's margins, loss and gradient. A block holds a few rows in registers, each thread
// COLUMNS of their numbers, so that the gradient needs no second read. SIMPLE promises one output
// and rows that fit the block; a thread's sums then stay in registers too.
// VARIANTS NUMBER=float COLUMNS=0,2,4 SIMPLE=0,1
// VARIANTS slopes=tallywood.losses:_tweedie value=tallywood.losses:_tweedie_value
enum { GRADIENT, CURVATURE, TOTALS, MARGINS, ROW_CURVATURES };
constexpr int ROWS = COLUMNS == 2 ? 16 : 8, LANES = 32 / ROWS;  // a warp's lanes for each row
constexpr int HELD = COLUMNS ? COLUMNS : 1, MAX_WARPS = 16, CACHE_LINE = 128;

// Sums each row's parts over the warp, and leaves them spread over that row's LANES lanes.
INLINE double fold_rows(double (&parts)[ROWS], int lane) {
#pragma unroll
  for (int half = ROWS / 2; half; half /= 2) {
    const bool upper = lane & half * LANES;
#pragma unroll
    for (int r = 0; r < ROWS / 2; ++r) {
      if (r >= half) continue;
      const double kept = upper ? parts[r + half] : parts[r], sent = upper ? parts[r] : parts[r + half];
      parts[r] = kept + __shfl_xor_sync(WARP, sent, half * LANES);
    }
  }
  return parts[0];
}

INLINE double sum_lanes(double part, int lanes) {
#pragma unroll
  for (int distance = 1; distance < lanes; distance *= 2) part += __shfl_xor_sync(WARP, part, distance);
  return part;
}

INLINE void prefetch(const char* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

KERNEL __launch_bounds__(32 * MAX_WARPS) linear_pass(
    int task, i64 rows, const NUMBER* __restrict__ numbers, const int* __restrict__ places,
    const i64* __restrict__ starts, const NUMBER* __restrict__ values,
    const double* __restrict__ target, const double* __restrict__ weight,
    const double* __restrict__ base_margin, double parameter, double unit,
    const double* __restrict__ centres, const double* __restrict__ coefficients, int dense, int each,
    int all_outputs, int width, int copies, double* scratch, double* out) {
  __shared__ double by_warp[MAX_WARPS][ROWS];
  const int lane = threadIdx.x & 31, warp = threadIdx.x >> 5, warps = blockDim.x >> 5;
  const int mine = lane / LANES, part = lane % LANES;  // this lane's row, and its place in that row
  const int outputs = SIMPLE ? 1 : all_outputs, span = blockDim.x * HELD;
  const int chunks = SIMPLE || !COLUMNS ? 1 : (dense + span - 1) / span;
  double* const sums = out + blockIdx.x % copies * (i64)outputs * (width + 2);
  double x[ROWS][HELD], held[HELD] = {}, intercept = 0, loss = 0, only_score;

  // A row's lanes take turns at its outputs.
  auto score = [&](int output) -> double& {
    if (SIMPLE) return only_score;
    return scratch[(output / LANES * (i64)gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x];
  };
  auto column_of = [&](int chunk, int c) { return chunk * span + 32 * (warp * HELD + c) + lane; };

  // The gradient does not wait for the loss's value, so a row's lanes each put one aside in turn,
  // and the whole warp works them out at once.
  double aside_margin = 0, aside_label = 0, aside_heft = 0;
  int turn = 0;
  auto add_values = [&] {
    if (aside_heft) loss += aside_heft * value(aside_margin, aside_label, parameter).x;
    aside_heft = 0, turn = 0;
  };

  for (i64 first = blockIdx.x * (i64)ROWS; first < rows; first += gridDim.x * (i64)ROWS) {
    const int count = min(rows - first, (i64)ROWS);
    const bool live = mine < count;
    const i64 row = live ? first + mine : first;
    auto load = [&](int chunk) {
      const NUMBER* at = numbers + first * dense + column_of(chunk, 0);
      NUMBER raw[ROWS][HELD];
#pragma unroll
      for (int r = 0; r < ROWS; ++r, at += r < count ? dense : 0)
#pragma unroll
        for (int c = 0; c < HELD; ++c) raw[r][c] = column_of(chunk, c) < dense ? at[32 * c] : 0;
#pragma unroll
      for (int c = 0; c < HELD; ++c) {
        const double centre = column_of(chunk, c) < dense ? centres[column_of(chunk, c)] : 0;
#pragma unroll
        for (int r = 0; r < ROWS; ++r) x[r][c] = raw[r][c] - centre;
      }
    };
    auto for_each_entry = [&](auto visit) {
      if (!places || !live) return;
      const i64 low = starts ? starts[row] : row * each, high = starts ? starts[row + 1] : low + each;
      for (i64 entry = low + warp * LANES + part; entry < high; entry += warps * LANES)
        if (places[entry] >= 0) visit(places[entry], values ? (double)values[entry] : 1.0);
    };

    const double label = target ? target[row] : 0, heft = weight ? unit * weight[row] : unit;
    for (int chunk = 0; chunk < chunks; ++chunk) {
      if (COLUMNS) load(chunk);
      if (COLUMNS && chunks == 1) {  // keeps the memory busy during the arithmetic
        const i64 next = first + gridDim.x * (i64)ROWS;
        const int bytes = max(min(rows - next, (i64)ROWS), 0LL) * dense * sizeof(NUMBER);
        for (int at = threadIdx.x * CACHE_LINE; at < bytes; at += blockDim.x * CACHE_LINE)
          prefetch((const char*)(numbers + next * dense) + at);
      }
      for (int output = 0; output < outputs; ++output) {
        const double* const own = coefficients + output * (i64)(width + 1);
        double margin = 0;
        if (COLUMNS) {
          double parts[ROWS] = {};
#pragma unroll
          for (int c = 0; c < HELD; ++c) {
            const double coefficient = column_of(chunk, c) < dense ? own[column_of(chunk, c)] : 0;
#pragma unroll
            for (int r = 0; r < ROWS; ++r) parts[r] = fma(x[r][c], coefficient, parts[r]);
          }
          margin = fold_rows(parts, lane);
        }
        if (!chunk) for_each_entry([&](int place, double v) { margin = fma(v, own[place], margin); });
        margin = sum_lanes(margin, LANES);
        if (warps > 1) {
          __syncthreads();
          if (!part) by_warp[warp][mine] = margin;
          __syncthreads();
          margin = 0;
          for (int other = part; other < warps; other += LANES) margin += by_warp[other][mine];
          margin = sum_lanes(margin, LANES);
        }
        if (!chunk) margin += own[width] + (base_margin ? base_margin[row * outputs + output] : 0);
        if (SIMPLE || output % LANES == part) score(output) = chunk ? score(output) + margin : margin;
      }
    }

    if (SIMPLE && task == GRADIENT && !warp) {
      if (part == turn && live) aside_margin = only_score, aside_label = label, aside_heft = heft;
      if (++turn == LANES) add_values();
    }

    double top = 0, log_total = 0;
    if (outputs > 1 && task != MARGINS) {
      double total = 0;
      top = -1e308;
      for (int output = part; output < outputs; output += LANES) top = fmax(top, score(output));
      for (int distance = 1; distance < LANES; distance *= 2)
        top = fmax(top, __shfl_xor_sync(WARP, top, distance));
      for (int output = part; output < outputs; output += LANES) total += exp(score(output) - top);
      log_total = log(sum_lanes(total, LANES));
    }
    for (int output = part; output < outputs; output += LANES) {  // margins become factors
      const double margin = score(output) - top - log_total;
      const double wanted = outputs > 1 ? label == output : label;
      double factor = task == MARGINS ? margin : heft, term = heft;
      if (task != MARGINS && task != TOTALS) {
        const double2 pair = slopes(margin, wanted, parameter);
        factor *= task == GRADIENT ? pair.x : pair.y;
        term = task != GRADIENT ? factor : SIMPLE ? 0 : heft * value(margin, wanted, parameter).x;
      }
      score(output) = live ? factor : 0;
      if (!live || warp) continue;
      const double of_intercept = task == TOTALS ? heft * wanted : factor;
      if (task >= MARGINS) {
        out[output * rows + row] = factor;
      } else if (SIMPLE) {
        intercept += of_intercept, loss += term;
      } else {
        atomicAdd(sums + output * (i64)(width + 2) + width, of_intercept);
        atomicAdd(sums + output * (i64)(width + 2) + width + 1, term);
      }
    }
    if (task >= MARGINS) continue;

    for (int chunk = chunks - 1; chunk >= 0; --chunk) {
      if (COLUMNS && chunk < chunks - 1) load(chunk);
      if (COLUMNS && task == CURVATURE)
#pragma unroll
        for (int r = 0; r < ROWS; ++r)
#pragma unroll
          for (int c = 0; c < HELD; ++c) x[r][c] *= x[r][c];
      for (int output = 0; output < outputs; ++output) {
        double* const own = sums + output * (i64)(width + 2);
        const double factor = SIMPLE || output % LANES == part ? score(output) : 0;
        if (COLUMNS) {
#pragma unroll
          for (int r = 0; r < ROWS; ++r) {
            const double of_row = __shfl_sync(WARP, factor, r * LANES + output % LANES);
#pragma unroll
            for (int c = 0; c < HELD; ++c) held[c] = fma(x[r][c], of_row, held[c]);
          }
          if (!SIMPLE)
#pragma unroll
            for (int c = 0; c < HELD; ++c) {
              if (column_of(chunk, c) < dense) atomicAdd(own + column_of(chunk, c), held[c]);
              held[c] = 0;
            }
        }
        if (places && !chunk) {
          const double of_row = __shfl_sync(WARP, factor, mine * LANES + output % LANES);
          for_each_entry([&](int place, double v) {
            atomicAdd(own + place, of_row * (task == CURVATURE ? v * v : v));
          });
        }
      }
    }
  }

  if (!SIMPLE || task >= MARGINS) return;
#pragma unroll
  for (int c = 0; c < HELD; ++c)
    if (column_of(0, c) < dense) atomicAdd(sums + column_of(0, c), held[c]);
  add_values();
  intercept = sum_lanes(intercept, 32), loss = sum_lanes(loss, 32);
  if (!threadIdx.x) atomicAdd(sums + width, intercept), atomicAdd(sums + width + 1, loss);
}
