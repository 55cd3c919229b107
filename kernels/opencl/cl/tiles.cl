// Reading the tiles of every weight format. A work item takes LANES of a strip's 16 rows.

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#if LANES == 1
#define WIDE(name) name
#define STORE(value, to) (*(to) = (value))
#else
#define WIDE(name) JOIN(name, LANES)
#define STORE(value, to) WIDE(vstore)(value, 0, to)
#endif
typedef WIDE(float) Floats;
typedef WIDE(int) Ints;
typedef WIDE(uint) Words;

// A matrix may be too large for one buffer. A piece holds its strips from `first` up to `last`.
#define PIECE global const uchar *data, global const uchar *supers, \
    int first, int last, int tiles, int skew

typedef struct {
    global const uchar *data, *supers;
    int skew, lane;
} Strip;

#define SUPER_BYTES (32 * (1 + HAS_MINIMUM))
#define STRIP(n, lane) strip_at(data, supers, (n) - first, tiles, skew, lane)

INLINE Strip strip_at(
    global const uchar *data, global const uchar *supers, size_t n, int tiles, int skew, int lane
) {
    int columns = HAS_SUPERS * ((tiles + skew + SUPER_TILES - 1) / SUPER_TILES);
    Strip strip = {data + n * tiles * TILE_BYTES, supers + n * columns * SUPER_BYTES, skew, lane};
    return strip;
}

INLINE Floats halves(global const uchar *at, int index) {
#if LANES == 1
    return vload_half(index, (global const half *)at);
#else
    return WIDE(vloada_half)(0, (global const half *)at + index);
#endif
}

#if BITS == 0

INLINE Floats tile_column(Strip strip, int tile, int column) {
    global const uchar *at = strip.data + tile * TILE_BYTES;
    int index = column * 16 + strip.lane;
#if TILE_BYTES == 4 * 16 * BLOCK
    return *(global const Floats *)(at + 4 * index);
#elif IS_BF16
    return WIDE(as_float)(WIDE(convert_uint)(*(global const WIDE(ushort) *)(at + 2 * index)) << 16);
#else
    return halves(at, index);
#endif
}

#else

#define ZERO (HAS_MINIMUM ? 0 : 1 << (BITS - 1))

// One of the tile's scales, or after them its minimum.
INLINE Floats tile_factor(Strip strip, int tile, int factor) {
    global const uchar *at = strip.data + tile * TILE_BYTES;
#if HAS_SUPERS
    global const uchar *supers = strip.supers + (tile + strip.skew) / SUPER_TILES * SUPER_BYTES;
    Floats steps = WIDE(convert_float)(*(global const WIDE(char) *)(at + factor * 16 + strip.lane));
    return steps * halves(supers, factor / SCALES * 16 + strip.lane);
#else
    return halves(at, factor * 16 + strip.lane);
#endif
}

INLINE Words plane_field(Strip strip, int tile, int quad, int low, int width) {
    global const uchar *codes = strip.data + (tile + 1) * TILE_BYTES - BITS * 64;
    global const uint *at = (global const uint *)codes + (low + quad % width) * 16 + strip.lane;
#if LANES > 4  // a tile starts on a multiple of only 16 bytes
    Words packed = WIDE(vload)(0, at);
#else
    Words packed = *(global const Words *)at;
#endif
    return (packed >> (quad - quad % width) & 0x01010101u * ((1u << width) - 1)) << low;
}

// Columns 4 * quad to 4 * quad + 3 of each row, a byte each.
INLINE Words tile_quad(Strip strip, int tile, int quad) {
#if BITS == 4 || BITS == 8
    return plane_field(strip, tile, quad, 0, BITS);
#else
    return plane_field(strip, tile, quad, 0, 4) | plane_field(strip, tile, quad, 4, BITS - 4);
#endif
}

INLINE Floats quad_code(Words quad, int n) {
    return WIDE(convert_float)(WIDE(as_int)(quad >> 8 * n & 0xFFu));
}

INLINE Floats tile_column(Strip strip, int tile, int column) {
    Floats steps = quad_code(tile_quad(strip, tile, column / 4), column % 4) - (float)ZERO;
    Floats weights = steps * tile_factor(strip, tile, column * SCALES / BLOCK);
    return HAS_MINIMUM ? weights - tile_factor(strip, tile, 1) : weights;
}

#endif
