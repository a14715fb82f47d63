// Prepended to every kernel, after the constants, formulas and `Node` from cuda_source.py.
typedef long long i64;
typedef unsigned long long u64;
typedef unsigned short u16;
typedef unsigned char u8;

#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__
#define FOR_EACH_ROW(row, rows) \
  for (i64 row = blockIdx.x * (i64)blockDim.x + threadIdx.x; row < rows; row += gridDim.x * (i64)blockDim.x)

constexpr unsigned WARP = ~0u;
constexpr i64 LARGEST_KEY = 0x7fffffffffffffffLL, MISSING = -LARGEST_KEY - 1;

struct Column { const char* values; i64 stride, kind; };  // kind: float32, float64, int64
struct __align__(16) Feature { int first_cell, bins, kind, column; };
struct Field { int column, shift, bits; };  // of a byte that features may share
struct Bounds { double lower, upper, middle; };
struct Pair { int parent, slots[2]; };
struct __align__(16) Segment { int start, count, before, unused; };  // `before`: rows of earlier pairs

INLINE int smaller_side(const Node& node) { return 2 * node.left_h > node.h; }
INLINE int goes_right(const unsigned* mask, int code) { return ~mask[code >> 5] >> (code & 31) & 1; }
INLINE int code_in(int byte, const Field& field) { return byte >> field.shift & ((1 << field.bits) - 1); }

// A warp turns a split's mask over its feature's codes into one over the bytes that hold them.
INLINE void mask_bytes(const Node& node, const Field& field, unsigned* mask) {
#pragma unroll
  for (int word = 0; word < 8; ++word) {
    const unsigned right = __ballot_sync(WARP, goes_right(node.mask, code_in(32 * word + (threadIdx.x & 31), field)));
    if (!(threadIdx.x & 31)) mask[word] = ~right;
  }
}

// A span is a node's room in a page's lists. The smaller child, with `count` rows, gets the first part.
INLINE void share_span(int2 span, int smaller, int count, int2* children) {
  children[smaller] = make_int2(span.x, count), children[1 - smaller] = make_int2(span.x + count, span.y - count);
}

// CuPy compiles with denormals flushed, so a cast would lose them.
INLINE double widen(int bits) {
  if (bits & 0x7f800000) return __int_as_float(bits);
  const double tiny = (bits & 0x7fffff) * 0x1p-149;
  return bits < 0 ? -tiny : tiny;
}

INLINE i64 float_key(double value) {
  const i64 bits = value == 0 ? 0 : __double_as_longlong(value);
  return bits ^ ((bits >> 63) & LARGEST_KEY);
}

INLINE i64 key_of(const Column& column, i64 row, bool whole) {
  const char* at = column.values + row * column.stride;
  if (column.kind == 2) {
    const i64 value = *(const i64*)at;
    return whole || value == MISSING ? value : float_key((double)value);
  }
  const double value = column.kind ? *(const double*)at : widen(*(const int*)at);
  if (value != value) return MISSING;
  if (!whole) return float_key(value);
  if (fabs(value) >= 0x1p63) return value > 0 ? LARGEST_KEY : MISSING + 1;
  return (i64)ceil(value);
}

INLINE int code_of(i64 key, const i64* keys, int last_code) {
  int code = 0;
#pragma unroll
  for (int half = 128; half; half >>= 1)
    if (keys[code + half - 1] < key) code += half;
  return key == MISSING ? last_code : code;
}

// SplitMix64's output function.
INLINE u64 mix(u64 word) {
  word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9ULL;
  word = (word ^ (word >> 27)) * 0x94D049BB133111EBULL;
  return word ^ (word >> 31);
}

constexpr int SHUFFLE_STREAM = 2, SHUFFLE_ROUNDS = 3, ROW_STREAM = 8;  // see forest_records.py

INLINE i64 stream(i64 key, i64 index) { return mix((u64)key + (index + 1) * 0x9E3779B97F4A7C15ULL); }

INLINE int feature_at(i64 key, unsigned position, unsigned features) {
  const int bits = max(32 - __clz(features - 1), 2);
  do {
    for (int turn = 0; turn < SHUFFLE_ROUNDS; ++turn) {
      const i64 word = stream(key, SHUFFLE_STREAM + turn);
      position = (position * (unsigned)(word & 0xFFFF | 1) + (unsigned)(word >> 16)) & ((1u << bits) - 1);
      position ^= position >> (bits >> 1);
    }
  } while (position >= features);
  return (position + (unsigned)(stream(key, SHUFFLE_STREAM + SHUFFLE_ROUNDS) & 0x3FFFFFFF)) % features;
}

template <class T> INLINE T warp_prefix(T value) {  // inclusive
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T other = __shfl_up_sync(WARP, value, distance);
    if ((threadIdx.x & 31) >= distance) value += other;
  }
  return value;
}

// The sum over the block's earlier threads. `totals` is shared, with a cell for each warp.
template <class T> INLINE T block_prefix(T value, T* totals, T& total) {
  const int lane = threadIdx.x & 31, warp = threadIdx.x >> 5;
  const T within = warp_prefix(value);
  __syncthreads();
  if (lane == 31) totals[warp] = within;
  __syncthreads();
  const T across = warp_prefix(lane < (blockDim.x >> 5) ? totals[lane] : T(0));
  total = __shfl_sync(WARP, across, 31);
  return __shfl_sync(WARP, across, warp) - totals[warp] + within - value;
}

// Where a row's Bloom filter of that many words notes a feature: in three bits of one word.
struct Mark { unsigned word, bits; };
INLINE Mark mark_of(unsigned feature, unsigned words) {
  const unsigned first = (feature + 1) * 0x9E3779B1u, second = (first ^ first >> 15) * 0x85EBCA6Bu;
  return {(first >> 16) * words >> 16, 1u << (second >> 27) | 1u << (second >> 22 & 31) | 1u << (second >> 17 & 31)};
}

// A page's codes by feature and row. A kernel that is compiled with SPARSE reads SparseCodes.
#if SPARSE
#define CODE_PARAMETERS const u8* __restrict__ slab, i64 slab_bytes, const i64* __restrict__ starts, \
  const unsigned* __restrict__ entries, const int* __restrict__ homes, \
  const unsigned* __restrict__ marks, i64 mark_words, i64 mark_stride
#define CODE_AT(feature, row) sparse_code(slab, slab_bytes, starts, entries, homes, marks, mark_words, mark_stride, feature, row)
INLINE int sparse_code(CODE_PARAMETERS, int feature, i64 row) {
  const int home = homes[feature];
  if (home >= 0) return slab[row * slab_bytes + home];
  const Mark mark = mark_of(feature, mark_words);
  if (marks && ~marks[mark.word * mark_stride + row] & mark.bits) return ~home;
  entries += starts[row];
  int size = starts[row + 1] - starts[row];
  if (!size) return ~home;
  for (; size > 1; size -= size >> 1)
    if (entries[size >> 1] >> 8 <= feature) entries += size >> 1;
  return *entries >> 8 == feature ? *entries & 255 : ~home;
}
#else
#define CODE_PARAMETERS const u8* __restrict__ columns, i64 feature_stride, i64 row_stride
#define CODE_AT(feature, row) columns[(u64)(feature) * (unsigned)feature_stride + (u64)(row) * (unsigned)row_stride]
#endif
