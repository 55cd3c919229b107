// One tile times up to ROWS rows of activations, of which row r is `x[r][at]`. `rows` is a constant
// wherever these are inlined.

#if IS_TILED
#define INPUT local const Input
#else
#define INPUT global const Input
#endif

#if FLOAT_TYPE

typedef struct { float values[BLOCK] __attribute__((aligned(16))); } Input;

INLINE void add_tile(Strip strip, int tile, INPUT **x, int at, int rows, Floats *sums) {
    UNROLL for (int column = 0; column < BLOCK; column++) {
        Floats weights = tile_column(strip, tile, column);
        UNROLL for (int r = 0; r < ROWS; r++)
            if (r < rows) sums[r] = MAD(weights, (Floats)x[r][at].values[column], sums[r]);
    }
}

#else

typedef Quantized Input;
#define SCALED_QUADS (BLOCK / 4 / SCALES)

#if DOT == DOT_FLOAT  // whole numbers of this size are exact as floats, so every path agrees

typedef Floats Dots;
#define DOT_ZERO ZERO

INLINE Dots add_quad(Words codes, INPUT *x, int quad, Dots dots) {
    UNROLL for (int n = 0; n < 4; n++)
        dots = MAD(quad_code(codes, n), (Floats)x->steps[4 * quad + n], dots);
    return dots;
}

#else

#if DOT == DOT_ARM
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#endif

typedef Ints Dots;
#define DOT_ZERO (BITS == 8 ? 0 : ZERO)  // the instructions take signed bytes

INLINE int add_dot(uint a, uint b, int sum) {
#if DOT == DOT_KHRONOS
    return sum + dot_4x8packed_ss_int(a, b);
#elif DOT == DOT_ARM
    return sum + arm_dot(as_char4(a), as_char4(b));
#elif DOT == DOT_NVIDIA || DOT == DOT_MMA
    __asm__("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
#elif DOT == DOT_AMD
    return __builtin_amdgcn_sdot4(a, b, sum, false);
#else
    int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
    return sum + products.x + products.y + products.z + products.w;
#endif
}

// Integer dots are for GPUs, whose work items take up to four lanes.
INLINE Dots add_quad(Words codes, INPUT *x, int quad, Dots dots) {
    uint4 four = quad < 4 ? x->low : x->high;
    uint steps = quad % 4 == 0 ? four.x : quad % 4 == 1 ? four.y : quad % 4 == 2 ? four.z : four.w;
    if (BITS == 8) codes ^= 0x80808080u;
#define LANE(n) add_dot(codes.n, steps, dots.n)
#if LANES == 1
    return add_dot(codes, steps, dots);
#elif LANES == 2
    return (Dots)(LANE(x), LANE(y));
#else
    return (Dots)(LANE(x), LANE(y), LANE(z), LANE(w));
#endif
}

#endif

// A tile has a part for each of its scales.
typedef struct { Floats scale, minimum; } Factors;

INLINE Factors factors_of(Strip strip, int tile, int part) {
    Factors factors = {tile_factor(strip, tile, part), (Floats)0};
    if (HAS_MINIMUM) factors.minimum = tile_factor(strip, tile, SCALES + part);
    return factors;
}

INLINE float total_of(float4 stats, int part) {
    return SCALES == 1 ? stats.w : part ? stats.z : stats.y;
}

// `scaled` is a part's integer sum times its scale.
INLINE Floats add_scaled(Floats scaled, Factors factors, float4 stats, int part, Floats sums) {
    sums = MAD(scaled, (Floats)stats.x, sums);
    if (!HAS_MINIMUM) return sums;
    return MAD(factors.minimum, (Floats)(-total_of(stats, part) * stats.x), sums);
}

INLINE void add_tile(Strip strip, int tile, INPUT **x, int at, int rows, Floats *sums) {
    UNROLL for (int part = 0; part < SCALES; part++) {
        Dots dots[ROWS];
        UNROLL for (int r = 0; r < ROWS; r++) dots[r] = 0;
        UNROLL for (int n = 0; n < SCALED_QUADS; n++) {
            int quad = part * SCALED_QUADS + n;
            Words codes = tile_quad(strip, tile, quad);
            UNROLL for (int r = 0; r < ROWS; r++)
                if (r < rows) dots[r] = add_quad(codes, x[r] + at, quad, dots[r]);
        }
        Factors factors = factors_of(strip, tile, part);
        UNROLL for (int r = 0; r < ROWS; r++) {
            if (r >= rows) continue;
            float4 stats = x[r][at].stats;
            Floats steps = WIDE(convert_float)(dots[r]) - DOT_ZERO * total_of(stats, part);
            sums[r] = add_scaled(steps * factors.scale, factors, stats, part, sums[r]);
        }
    }
}

#endif
