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
#define UNROLL _Pragma("unroll")
// Divides the iterations from 0 up to `count` among the items of a work-group.
#define SHARED_LOOP(i, count) for (int i = get_local_id(0); i < (count); i += get_local_size(0))
#define SIGMOID(x) (1.0f / (1.0f + exp(-(x))))

// A step is a count for each kind of rows, the offset of its scans, these records, and then what
// the offsets point to.
typedef struct {
    int token, position;
    int pages, rotations;  // offsets of its pages, as [page, cache group], and its ropes
    int source, filter;  // for the output with this index: its row, and its TopKFilter's offset
    int snapshot;  // the slot that gets a copy of the recurrent state after it, if any
} Row;

INLINE Row row_of(global const int *step, int n) { return ((global const Row *)(step + 3))[n]; }

#define DOT_FLOAT 0
#define DOT_PLAIN 1
#define DOT_KHRONOS 2
#define DOT_ARM 3
#define DOT_NVIDIA 4
#define DOT_AMD 5

// A block of activations quantised to int8, which is what integer weights are multiplied by.
typedef struct {
#if DOT == DOT_FLOAT
    float steps[BLOCK];
#else
    uint4 quads[2];
#endif
    float4 stats;  // the scale, then the sums of the first 16 values, the last 16, and all 32
} Quantized;

INLINE float sum8(float8 x) {
    float4 fours = x.lo + x.hi;
    float2 twos = fours.lo + fours.hi;
    return twos.x + twos.y;
}

INLINE float sum16(float16 x) { return sum8(x.lo + x.hi); }

INLINE float max16(float16 x) {
    float8 eights = fmax(x.lo, x.hi);
    float4 fours = fmax(eights.lo, eights.hi);
    return fmax(fmax(fours.x, fours.y), fmax(fours.z, fours.w));
}

INLINE void quantize_block(float16 low, float16 high, global Quantized *out) {
    float scale = fmax(max16(fmax(fabs(low), fabs(high))), 1e-30f) / 127.0f;
    low = rint(low / scale);
    high = rint(high / scale);
#if DOT == DOT_FLOAT
    vstore16(low, 0, out->steps);
    vstore16(high, 1, out->steps);
#else
    out->quads[0] = as_uint4(convert_char16(low));
    out->quads[1] = as_uint4(convert_char16(high));
#endif
    // A NaN would be lost as an integer, so the scale takes it along.
    float total = sum16(low) + sum16(high);
    out->stats = (float4)(isnan(total) ? total : scale, sum16(low), sum16(high), total);
}
