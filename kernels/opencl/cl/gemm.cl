// The matmul of many rows on a processor. It has a work item for each strip and row group.

kernel void gemm(MATMUL_ARGS, global const int4 *row_groups, global const int *order) {
    RowGroup group = find_row_group(step[kind], row_groups, ROWS, get_global_id(1));
    Target target = FIND_TARGET(get_global_id(0) / ITEMS);
    int strip = strip_of(target, group.expert), lane = get_global_id(0) % ITEMS * LANES;
    if (group.count <= 0 || !holds(target.matrix, strip)) return;

    global const Input *inputs[ROWS];
    Floats totals[ROWS], sums[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        inputs[r] = x + slot_of(group, order, r) / slots * tiles0;
        totals[r] = 0;
    }
    for (int slice = 0; slice < SLICES; slice++) {
        sum_slice(strip_at(target.matrix, strip, lane), tiles0, slice, inputs, ROWS, sums);
        UNROLL for (int r = 0; r < ROWS; r++) totals[r] += sums[r];
    }
    UNROLL for (int r = 0; r < ROWS; r++)
        if (r < group.count) store_sums(totals[r], target, slot_of(group, order, r), lane);
}
