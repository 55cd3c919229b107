// out = x @ weights.T, for a row group: up to ROWS rows that share an expert.
//
// The columns are cut into SLICES, whose sums are then added in order. In `gemv`, work items
// share out the slices; in `gemm`, each goes through all of them. The bits are the same.

#define SLICES 32
#define ITEMS (16 / LANES)  // across a strip

// For experts, `row_groups` and `order` come from `sort_by_expert`, and `slots` outputs share a
// row of x.
#define MATMUL global const int *step, int kind, global const int4 *row_groups, \
    global const int *order, int slots, global const Input *x, MATRIX_BUFFER, \
    int strips, int gating, global float *out

typedef struct { int expert, start, count; } RowGroup;

INLINE RowGroup find_row_group(
    global const int *step, int kind, global const int4 *row_groups, int n
) {
    RowGroup group = {0, n * ROWS, min(step[kind] - n * ROWS, ROWS)};
    if (row_groups) {
        int4 found = n < row_groups[0].x ? row_groups[1 + n] : (int4)0;
        group.expert = found.x, group.start = found.y, group.count = found.z;
    }
    return group;
}

// Rows past the group's end repeat its last, so that loops need no test.
INLINE int slot_of(RowGroup group, global const int *order, int r) {
    int place = group.start + min(r, group.count - 1);
    return order ? order[place] : place;
}

INLINE void sum_slice(
    Strip strip, int tiles, int slice, global const Input **x, int rows, Floats *sums
) {
    UNROLL for (int r = 0; r < ROWS; r++) sums[r] = 0;
    for (int tile = tiles * slice / SLICES; tile < tiles * (slice + 1) / SLICES; tile++)
        add_tile(strip, tile, x, rows, sums);
}

// With a `gating` of 1 (SiLU) or 2 (GELU), `out` holds the gates. Both are x * sigmoid(something).
INLINE void emit(Floats sums, int gating, global float *out) {
    if (!gating) {
        STORE(sums, out);
        return;
    }
    float each[LANES];
    STORE(sums, each);
    for (int n = 0; n < LANES; n++) {
        float x = out[n], inner = gating == 1 ? x : x * MAD(x * x, GELU_CUBIC, GELU_LINEAR);
        out[n] = x / (1.0f + exp(fmin(-inner, 80.0f))) * each[n];
    }
}

#if IS_GEMV

// A work-group for each strip and row group.
kernel void gemv(MATMUL) {
    local Floats parts[ROWS][SLICES * ITEMS];
    RowGroup group = find_row_group(step, kind, row_groups, get_group_id(1));
    int own = get_group_id(0), strip = group.expert * strips + own;
    int count = first <= strip && strip < last ? group.count : 0;

    SHARED_LOOP(i, count > 0 ? SLICES * ITEMS : 0) {
        global const Input *inputs[ROWS];
        Floats sums[ROWS];
        UNROLL for (int r = 0; r < ROWS; r++)
            inputs[r] = x + slot_of(group, order, r) / slots * tiles;
        Strip weights = STRIP(strip, i % ITEMS * LANES);
        if (count == 1) sum_slice(weights, tiles, i / ITEMS, inputs, 1, sums);
        else sum_slice(weights, tiles, i / ITEMS, inputs, ROWS, sums);
        UNROLL for (int r = 0; r < ROWS; r++)
            if (r < count) parts[r][i] = sums[r];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(i, count * ITEMS) {
        Floats total = 0;
        for (int slice = 0; slice < SLICES; slice++)
            total += parts[i / ITEMS][slice * ITEMS + i % ITEMS];
        size_t place = (size_t)slot_of(group, order, i / ITEMS) * strips + own;
        emit(total, gating, out + place * 16 + i % ITEMS * LANES);
    }
}

#else

// A work item for each LANES outputs of each row group.
kernel void gemm(MATMUL) {
    RowGroup group = find_row_group(step, kind, row_groups, get_global_id(1));
    int own = get_global_id(0) / ITEMS, lane = get_global_id(0) % ITEMS * LANES;
    int strip = group.expert * strips + own;
    if (own >= strips || group.count <= 0 || strip < first || strip >= last) return;

    global const Input *inputs[ROWS];
    Floats totals[ROWS], sums[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        inputs[r] = x + slot_of(group, order, r) / slots * tiles;
        totals[r] = 0;
    }
    for (int slice = 0; slice < SLICES; slice++) {
        sum_slice(STRIP(strip, lane), tiles, slice, inputs, ROWS, sums);
        UNROLL for (int r = 0; r < ROWS; r++) totals[r] += sums[r];
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
        size_t place = (size_t)slot_of(group, order, r) * strips + own;
        if (r < group.count) emit(totals[r], gating, out + place * 16 + lane);
    }
}

#endif
