// What the kernels of out = x @ weights.T have in common.
//
// The columns are cut into SLICES, whose sums are then added in order. In gemv.cl, work items
// share out the slices; in the other kernels, each goes through all of them. The bits are the same.

#define SLICES 32
#define ITEMS (16 / LANES)  // across a strip

// A launch multiplies x by up to four matrices, whose strips it numbers one after another.
typedef struct {
    MatrixBuffer matrix;
    global float *out;
    int strips, strip;  // of one expert, and which of them is meant
} Target;

#define TARGET_ARGS(n) MATRIX_ARGS(n), global float *out##n, int strips##n
#define TARGET(n, strip) (Target){MATRIX(n), out##n, strips##n, strip}
#define FIND_TARGET(strip) \
    or_next(or_next(or_next(TARGET(0, strip), TARGET(1, 0)), TARGET(2, 0)), TARGET(3, 0))

// In an MoE layer, out has a row for each slot, and `slots` of them share a row of x.
#define MATMUL_ARGS global const int *step, int kind, global const Input *x, int slots, \
    TARGET_ARGS(0), TARGET_ARGS(1), TARGET_ARGS(2), TARGET_ARGS(3)

INLINE Target or_next(Target target, Target next) {
    next.strip = target.strip - target.strips;
    if (next.strip < 0) return target;
    return next;
}

// Returns the strip's number in its matrix, or -1 if it is past the last.
INLINE int strip_of(Target target, int expert) {
    return target.strip < target.strips ? expert * target.strips + target.strip : -1;
}

INLINE void store_sums(Floats sums, Target target, int slot, int lane) {
    size_t strip = (size_t)slot * target.strips + target.strip;
    *(global Floats *)(target.out + strip * 16 + lane) = sums;
}

INLINE int slice_tiles(int tiles) { return (tiles + SLICES - 1) / SLICES; }

INLINE void sum_slice(Strip strip, int tiles, int slice, INPUT **x, int rows, Floats *sums) {
    int first = slice * slice_tiles(tiles), stop = min(first + slice_tiles(tiles), tiles);
    UNROLL for (int r = 0; r < ROWS; r++) sums[r] = 0;
    UNROLL_BY(AHEAD) for (int tile = first; tile < stop; tile++)
        add_tile(strip, tile, x, tile, rows, sums);
}

// Rows that are multiplied together, since they share an expert.
typedef struct { int expert, start, count; } RowGroup;

// For experts, `row_groups` and `order` come from `sort_by_expert`.
INLINE RowGroup find_row_group(int rows, global const int4 *row_groups, int size, int n) {
    RowGroup group = {0, n * size, min(rows - n * size, size)};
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
