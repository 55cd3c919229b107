// What every program starts with. Capitals that are not defined here come from the build options.
//
// No sum's order depends on a work-group's size or on the step's other rows. So a row has the same
// bits alone and in a batch, and tuning never changes a result.

#pragma OPENCL FP_CONTRACT OFF

#if HAS_FMA
#define MAD(a, b, c) fma(a, b, c)
#else  // where fma is emulated, it is very slow
#define MAD(a, b, c) ((a) * (b) + (c))
#endif

#define INLINE static inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(n) PRAGMA(unroll n)
// Divides the iterations from 0 up to `count` among the items of a work-group.
#define SHARED_LOOP(i, count) for (int i = get_local_id(0); i < (count); i += get_local_size(0))
#define SIGMOID(x) (1.0f / (1.0f + exp(-(x))))

#define LINE 128  // bytes

// Asks for memory that will soon be read. NVIDIA's compiler ignores OpenCL's own `prefetch`.
INLINE void prefetch_line(global const uchar *at) {
#if PREFETCHES
    __asm__ volatile("prefetch.global.L2 [%0];" :: "l"(at));
#endif
}

// A step is a count for each kind of rows, the offset of its scans, these records, and then what
// the offsets point to.
typedef struct {
    int token, position;
    int pages, rotations;  // offsets of its pages, as [page, cache group], and its ropes
    int source, filter;  // for the output with this index: its row, and its TopKFilter's offset
    int block_start, block_rows;  // of the query block with this index; see attention.cl
    int snapshot;  // the slot that gets a copy of the recurrent state after it, if any
} Row;

INLINE Row row_of(global const int *step, int n) { return ((global const Row *)(step + 3))[n]; }

#define DOT_FLOAT 0
#define DOT_PLAIN 1
#define DOT_KHRONOS 2
#define DOT_ARM 3
#define DOT_NVIDIA 4
#define DOT_AMD 5
#define DOT_MMA 6  // NVIDIA's tensor cores

// A block of activations quantised to int8, which is what integer weights are multiplied by.
typedef struct {
#if DOT == DOT_FLOAT
    float steps[BLOCK];
#else
    uint4 low, high;  // a byte each
#endif
    float4 stats;  // the scale, then the sums of the first 16 values, the last 16, and all 32
} Quantized;

INLINE float sum8(float8 x) {
    float4 fours = x.lo + x.hi;
    float2 twos = fours.lo + fours.hi;
    return twos.x + twos.y;
}

INLINE float sum16(float16 x) { return sum8(x.lo + x.hi); }

#define IS_AHEAD(values, n, own) (values[n] > values[own]) | ((values[n] == values[own]) & (n < own))

// Returns the place of one value in descending order, where the first of equals comes first.
INLINE int count_ahead(local const float *values, int count, int own) {
    int ahead = 0;
    for (int n = 0; n < count; n++) ahead += IS_AHEAD(values, n, own);
    return ahead;
}

// The bits of magnitudes are in their order, with NaN above infinity.
INLINE float max_magnitude(uint8 bits) {
    uint4 fours = max(bits.lo, bits.hi);
    return as_float(max(max(fours.x, fours.y), max(fours.z, fours.w)));
}

INLINE uint8 magnitudes(float8 x) { return as_uint8(x) & 0x7FFFFFFFu; }

// A work-group quantises blocks, which it may just have written. A NaN goes into the scale.
INLINE void quantize(global const float8 *x, global Quantized *out, int blocks) {
    barrier(CLK_GLOBAL_MEM_FENCE);
    SHARED_LOOP(i, 4 * blocks) {
        uint8 peaks = as_uint(1e-30f);
        UNROLL for (int n = 0; n < 4; n++) peaks = max(peaks, magnitudes(x[i / 4 * 4 + n]));
        float scale = max_magnitude(peaks) / 127.0f;
        float8 steps = rint(x[i] / scale);
#if DOT == DOT_FLOAT
        vstore8(steps, i % 4, out[i / 4].steps);
#else
        ((global char8 *)(out + i / 4))[i % 4] = convert_char8(steps);
#endif
        if (i % 4 == 0) *(global float *)&out[i / 4].stats = scale;
    }
    barrier(CLK_GLOBAL_MEM_FENCE);
    SHARED_LOOP(i, blocks) {
#if DOT == DOT_FLOAT
        float low = sum16(vload16(0, out[i].steps)), high = sum16(vload16(1, out[i].steps));
#else
        float low = sum16(convert_float16(as_char16(out[i].low)));
        float high = sum16(convert_float16(as_char16(out[i].high)));
#endif
        out[i].stats = (float4)(out[i].stats.x, low, high, low + high);
    }
}

// Some kernels have a work-group for each row and each SPAN of its blocks.
typedef struct { int start, blocks; } Span;  // `start` counts from the first row's first block

INLINE Span own_span(int row_blocks) {
    int first = get_group_id(0) * SPAN;
    Span span = {get_group_id(1) * row_blocks + first, min(row_blocks - first, SPAN)};
    return span;
}

// A slot is one of a row's `active` experts, which `route` has put in `ids`.
INLINE int expert_of(global const float *ids, int ids_width, int active, int slot) {
    return ids[slot / active * ids_width + slot % active];
}
