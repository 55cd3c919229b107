// The matmul of a few rows, whose speed is that of reading the weights. It has a work-group for
// each strip and row group.

INLINE void multiply_strip(
    Target target, RowGroup group, global const Input *x, int slots, int rows, local Floats *parts
) {
    int strip = strip_of(target, group.expert), tiles = target.matrix.tiles;
    int count = holds(target.matrix, strip) ? group.count : 0;
    SHARED_LOOP(n, count ? tiles * TILE_BYTES / LINE : 0)
        prefetch_line(strip_at(target.matrix, strip, 0).data + n * LINE);

    SHARED_LOOP(i, count ? SLICES * ITEMS : 0) {
        global const Input *inputs[ROWS];
        Floats sums[ROWS];
        UNROLL for (int r = 0; r < ROWS; r++) inputs[r] = x + slot_of(group, 0, r) / slots * tiles;
        Strip weights = strip_at(target.matrix, strip, i % ITEMS * LANES);
        sum_slice(weights, tiles, i / ITEMS, inputs, rows, sums);
        UNROLL for (int r = 0; r < ROWS; r++)
            if (r < rows) parts[r * SLICES * ITEMS + i] = sums[r];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(i, count * ITEMS) {
        Floats total = 0;
        UNROLL for (int slice = 0; slice < SLICES; slice++)
            total += parts[(i / ITEMS * SLICES + slice) * ITEMS + i % ITEMS];
        store_sums(total, target, group.start + i / ITEMS, i % ITEMS * LANES);
    }
}

// Each slot is a row group, so that experts need no sorting. `ids` is null in a dense layer.
kernel void gemv(MATMUL_ARGS, global const float *ids, int ids_width, int active, int first_held) {
    local Floats parts[SLICES * ITEMS];
    int slot = get_group_id(1);
    RowGroup group = {ids ? expert_of(ids, ids_width, active, slot) - first_held : 0, slot, 1};
    multiply_strip(FIND_TARGET(get_group_id(0)), group, x, slots, 1, parts);
}

kernel void gemv_rows(MATMUL_ARGS) {
    local Floats parts[ROWS * SLICES * ITEMS];
    RowGroup group = find_row_group(step[kind], 0, ROWS, get_group_id(1));
    multiply_strip(FIND_TARGET(get_group_id(0)), group, x, 1, ROWS, parts);
}
