// A thread bins eight features of one row, and stores their codes as one word. Blocks that
// share rows run side by side, so a row's line is fetched and written back once.
KERNEL bin_columns(const Column* columns, i64 features, i64 rows, i64 words, const bool* whole,
                   const i64* keys, const int* last_code, u64* codes) {
  const int word = blockIdx.x % words;
  const i64 row = blockIdx.x / words * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  u64 packed = 0;
#pragma unroll
  for (int byte = 0; byte < 8; ++byte) {
    const int feature = 8 * word + byte;
    if (feature >= features) break;
    const i64 key = key_of(columns[feature], row, whole[feature]);
    packed |= (u64)code_of(key, keys + feature * 256, last_code[feature]) << (8 * byte);
  }
  codes[row * words + word] = packed;
}

KERNEL transpose_codes(const u64* codes, i64 features, i64 rows, i64 words, u8* columns) {
  const int word = blockIdx.x % words;
  const i64 row = blockIdx.x / words * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  const u64 packed = codes[row * words + word];
#pragma unroll
  for (int byte = 0; byte < 8; ++byte)
    if (8 * word + byte < features) columns[(8 * word + byte) * rows + row] = packed >> (8 * byte);
}
