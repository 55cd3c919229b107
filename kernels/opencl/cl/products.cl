// One tile times up to ROWS rows of activations. `rows` is a constant wherever these are inlined.

#if FLOAT_TYPE

typedef struct { float values[BLOCK] __attribute__((aligned(16))); } Input;

INLINE void add_tile(Strip strip, int tile, global const Input **x, int rows, Floats *sums) {
    UNROLL for (int column = 0; column < BLOCK; column++) {
        Floats weights = tile_column(strip, tile, column);
        UNROLL for (int r = 0; r < ROWS; r++)
            if (r < rows) sums[r] = MAD(weights, (Floats)x[r][tile].values[column], sums[r]);
    }
}

#else

typedef Quantized Input;
#define SCALED_QUADS (BLOCK / 4 / SCALES)

#if DOT == DOT_FLOAT  // whole numbers of this size are exact as floats, so every path agrees

typedef Floats Dots;
#define DOT_ZERO ZERO

INLINE Dots add_quad(Words codes, global const Input *x, int quad, Dots dots) {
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
#elif DOT == DOT_NVIDIA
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
INLINE Dots add_quad(Words codes, global const Input *x, int quad, Dots dots) {
    uint4 four = x->quads[quad / 4];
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

INLINE void add_tile(Strip strip, int tile, global const Input **x, int rows, Floats *sums) {
    UNROLL for (int part = 0; part < SCALES; part++) {
        Dots dots[ROWS];
        UNROLL for (int r = 0; r < ROWS; r++) dots[r] = 0;
        UNROLL for (int n = 0; n < SCALED_QUADS; n++) {
            int quad = part * SCALED_QUADS + n;
            Words codes = tile_quad(strip, tile, quad);
            UNROLL for (int r = 0; r < ROWS; r++)
                if (r < rows) dots[r] = add_quad(codes, x[r] + tile, quad, dots[r]);
        }
        Floats scale = tile_factor(strip, tile, part);
        UNROLL for (int r = 0; r < ROWS; r++) {
            if (r >= rows) continue;
            float4 stats = x[r][tile].stats;
            float total = SCALES == 1 ? stats.w : part ? stats.z : stats.y;
            Floats steps = WIDE(convert_float)(dots[r]) - DOT_ZERO * total;
            sums[r] = MAD(steps, scale * stats.x, sums[r]);
            if (HAS_MINIMUM) {
                Floats minimum = tile_factor(strip, tile, SCALES + part);
                sums[r] = MAD(minimum, (Floats)(-total * stats.x), sums[r]);
            }
        }
    }
}

#endif
