// Goes between features and the byte columns that they share.
KERNEL pack_codes(const u8* codes, i64 code_bytes, i64 rows, const Field* fields, const int* members,
                  const int* starts, i64 columns, u8* out, i64 out_bytes) {
  FOR_EACH_ROW(at, rows * out_bytes) {
    const i64 row = at / out_bytes, column = at - row * out_bytes;
    int byte = 0;
    for (int member = starts[min(column, columns)]; member < starts[min(column + 1, columns)]; ++member) {
      const int feature = members[member];
      byte |= codes[row * code_bytes + feature] << fields[feature].shift;
    }
    out[at] = byte;
  }
}

KERNEL unpack_codes(const u8* packed, i64 packed_bytes, i64 rows, const Field* fields, i64 features,
                    u8* out, i64 out_bytes) {
  FOR_EACH_ROW(at, rows * out_bytes) {
    const i64 row = at / out_bytes, feature = at - row * out_bytes;
    out[at] = feature < features ? code_in(packed[row * packed_bytes + fields[feature].column], fields[feature]) : 0;
  }
}

// A warp for each node.
KERNEL translate_nodes(const Node* nodes, const Field* fields, Node* out) {
  const Node& node = nodes[blockIdx.x];
  if (threadIdx.x < NODE_WORDS) ((i64*)(out + blockIdx.x))[threadIdx.x] = ((const i64*)&node)[threadIdx.x];
  if (node.feature < 0) return;
  __syncwarp();
  const Field field = fields[node.feature];
  if (!threadIdx.x) out[blockIdx.x].feature = field.column;
  mask_bytes(node, field, out[blockIdx.x].mask);
}

KERNEL pick_columns(const Feature* tallied, i64 count, const Field* fields, Feature* columns, int* members) {
  FOR_EACH_ROW(at, count) members[at] = tallied[at].column, columns[at].column = fields[members[at]].column;
}

constexpr int BLOCK_COLUMNS = 4;

// A warp for each column of each histogram. Even lanes sum gradients and odd ones hessians.
KERNEL __launch_bounds__(32 * BLOCK_COLUMNS) take_apart(
    longlong2* joint, i64 joint_cells, const Field* fields, const Feature* columns, const int* members,
    const int* starts, i64 count, const Feature* features, i64* out, i64 cells) {
  __shared__ longlong2 staged[BLOCK_COLUMNS][256];
  const int lane = threadIdx.x & 31, warp = threadIdx.x >> 5, column = blockIdx.x * BLOCK_COLUMNS + warp;
  if (column >= count) return;
  joint += blockIdx.y * joint_cells + columns[column].first_cell;
  const int size = columns[column].bins, first = starts[column], stop = starts[column + 1];
  const longlong2 zero = make_longlong2(0, 0);
  longlong2 held[8];
#pragma unroll
  for (int u = 0; u < 8; ++u) held[u] = 32 * u + lane < size ? joint[32 * u + lane] : zero;
  bool used = false;
#pragma unroll
  for (int u = 0; u < 8; ++u) {
    staged[warp][32 * u + lane] = held[u];
    if (held[u].x | held[u].y) joint[32 * u + lane] = zero, used = true;
  }
  __syncwarp();
  if (!__any_sync(WARP, used)) return;

  const i64* const terms = (const i64*)staged[warp] + (lane & 1);
  for (int at = first; at < stop; ++at) {
    const Feature member = features[members[at]];
    const Field field = fields[members[at]];
    // With fewer than 16 bins, several lanes share one. Each bin starts elsewhere, to spread over the banks.
    const int bins = 1 << field.bits, others = 256 >> field.bits, sharing = max(16 >> field.bits, 1);
    for (int place = lane >> 1; place < bins * sharing; place += 16) {
      const int bin = place & (bins - 1);
      i64 sum = 0;
#pragma unroll 4
      for (int turn = place >> field.bits; turn < others; turn += sharing) {
        const int other = (turn + bin) & (others - 1), below = other & ((1 << field.shift) - 1);
        sum += terms[2 * ((other - below) << field.bits | bin << field.shift | below)];
      }
      for (int distance = 2 * bins; distance < 32; distance *= 2) sum += __shfl_xor_sync(WARP, sum, distance);
      if (place < member.bins) out[2 * (blockIdx.y * cells + member.first_cell + bin) + (lane & 1)] = sum;
    }
  }
}
