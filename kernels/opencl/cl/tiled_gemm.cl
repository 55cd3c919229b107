// The matmul of many rows on a GPU. A work-group takes a row group through GROUP / DOWN * LANES
// outputs, and brings its activations to local memory a stage at a time.
//
// DOWN neighbouring work items have the same outputs, and take the rows in turn. That is how
// NVIDIA's `mma` instruction deals out its results.

#define DOWN 4
#define GROUP_ROWS (DOWN * ROWS)
#define VECTORS ((int)(sizeof(Input) / sizeof(uint4)))
#define COPIES 6  // vectors that each work item brings, all of which wait in its registers
#define COPIERS (GROUP / GROUP_ROWS)  // work items for each row
#define STAGE (COPIES * COPIERS / VECTORS)  // tiles
#define PITCH (STAGE * VECTORS | 1)  // which keeps neighbouring rows in different banks

INLINE local const Input *staged_row(local const uint4 *staged, int row) {
    return (local const Input *)(staged + row * PITCH);
}

#if DOT == DOT_MMA && !FLOAT_TYPE

#if FACTOR_TYPE == E4M3
#define START 0
INLINE Floats times_scale(Ints dots, Floats scale) { return WIDE(convert_float)(dots) * scale; }
#else
// Sums start from the bits of 1.5 * 2 ** 23, and so need no conversion to be floats. Other formats'
// scales have so few bits that taking that away again is exact.
#define START 0x4B400000
INLINE Floats times_scale(Ints dots, Floats scale) {
    return fma(WIDE(as_float)(dots), scale, scale * -as_float(START));
}
#endif

// Multiplies 16 outputs by 8 rows, over all of a tile's columns or else one part's. A work item
// gives two outputs' quads and one row's, and gets those outputs of two rows.
INLINE int4 mma(const uint2 *codes, const uint *steps, int part) {
    int a, b, c, d;
#if SCALES == 1
    __asm__ volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%10,%10,%10};"
        : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
        : "r"(codes[0].x), "r"(codes[0].y), "r"(codes[1].x), "r"(codes[1].y),
          "r"(steps[0]), "r"(steps[1]), "r"(START)
    );
#else
    __asm__ volatile(
        "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 "
        "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%7,%7,%7,%7};"
        : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
        : "r"(codes[part].x), "r"(codes[part].y), "r"(steps[part]), "r"(START)
    );
#endif
    return (int4)(a, c, b, d);
}

// `at` is the tile's place in the stage. Integer sums are exact, so the bits are the same.
INLINE void add_staged(Strip strip, int tile, local const uint4 *staged, int at, Floats *sums) {
    int down = get_local_id(0) % DOWN, across = get_local_id(0) / DOWN % 8;
    Words codes[2];
    UNROLL for (int n = 0; n < 2; n++)  // as signed bytes
        codes[n] = (tile_quad(strip, tile, down + 4 * n) + (128 - ZERO) * EACH_BYTE) ^ 0x80808080u;

    UNROLL for (int part = 0; part < SCALES; part++) {
        Factors factors = factors_of(strip, tile, part);
        UNROLL for (int r = 0; r < ROWS; r += 2) {
            int row = (r + across % 2) * DOWN + across / 2;
            local const uint *given = (local const uint *)(staged_row(staged, row) + at);
            uint steps[2] = {given[down], given[down + 4]};
#if LANES == 2
            int4 both = mma(codes, steps, part);
#else
            uint2 low[2] = {codes[0].lo, codes[1].lo}, high[2] = {codes[0].hi, codes[1].hi};
            int8 both = ((int8)(mma(low, steps, part), mma(high, steps, part))).s01452367;
#endif
            UNROLL for (int n = 0; n < 2; n++) {
                Floats scaled = times_scale(n ? both.hi : both.lo, factors.scale);
                float4 stats = staged_row(staged, (r + n) * DOWN + down)[at].stats;
                sums[r + n] = add_scaled(scaled, factors, stats, part, sums[r + n]);
            }
        }
    }
}

#else

INLINE void add_staged(Strip strip, int tile, local const uint4 *staged, int at, Floats *sums) {
    local const Input *inputs[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++)
        inputs[r] = staged_row(staged, r * DOWN + get_local_id(0) % DOWN);
    add_tile(strip, tile, inputs, at, ROWS, sums);
}

#endif

INLINE void copy_row(global const Input *x, int tiles, local uint4 *to) {
    UNROLL for (int n = 0; n < COPIES; n++) {
        int i = n * COPIERS + get_local_id(0) % COPIERS;
        if (i < tiles * VECTORS) to[i] = ((global const uint4 *)x)[i];
    }
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void tiled_gemm(
    MATMUL_ARGS, global const int4 *row_groups, global const int *order
) {
    local uint4 staged[GROUP_ROWS * PITCH];
    RowGroup group = find_row_group(step[kind], row_groups, GROUP_ROWS, get_group_id(1));
    if (group.count <= 0) return;
    int copied_row = get_local_id(0) / COPIERS;
    x += slot_of(group, order, copied_row) / slots * tiles0;

    int across = get_global_id(0) / DOWN, lane = across % ITEMS * LANES;
    Target target = FIND_TARGET(across / ITEMS);
    int strip = strip_of(target, group.expert);
    // A work item without a strip goes along with the others, on any weights.
    bool has_strip = holds(target.matrix, strip);
    MatrixBuffer any = MATRIX(0);
    Strip weights = strip_at(has_strip ? target.matrix : any, has_strip ? strip : any.first, lane);

    Floats totals[ROWS], sums[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) totals[r] = sums[r] = 0;
    for (int first = 0, slice_end = slice_tiles(tiles0); first < tiles0; first += STAGE) {
        int stage_end = min(first + STAGE, tiles0);
        int at = first * TILE_BYTES + get_local_id(0) % (DOWN * ITEMS) * LINE;
        for (; at < stage_end * TILE_BYTES; at += DOWN * ITEMS * LINE)
            prefetch_line(weights.data + at);
        barrier(CLK_LOCAL_MEM_FENCE);
        copy_row(x + first, stage_end - first, staged + copied_row * PITCH);
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int tile = first; tile < stage_end;) {
            int stop = min(stage_end, slice_end);
            for (; tile < stop; tile++)
                add_staged(weights, tile, staged, tile - first, sums);
            if (tile < slice_end) break;
            UNROLL for (int r = 0; r < ROWS; r++) totals[r] += sums[r], sums[r] = 0;
            slice_end += slice_tiles(tiles0);
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
        int row = r * DOWN + get_local_id(0) % DOWN;
        if (has_strip && row < group.count)
            store_sums(totals[r] + sums[r], target, slot_of(group, order, row), lane);
    }
}
