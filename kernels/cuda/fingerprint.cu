KERNEL hash_rows(const Column* columns, i64 features, i64 rows, u64* hashes) {
  FOR_EACH_ROW(row, rows) {
    u64 state = 1;
    for (int feature = 0; feature < features; ++feature)
      state = mix(state + (u64)key_of(columns[feature], row, false));
    hashes[row] = state;
  }
}
