// Reads the tiles of any weight format. A work item takes LANES of a strip's 16 rows.
// The format's macros are the fields of `FormatConstants` in kernels/formats.py.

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

// A matrix may need several buffers. This one holds its strips from `first` up to `last`.
#define MATRIX_BUFFER global const uchar *data, global const uchar *supers, \
    int first, int last, int tiles, int super_offset

typedef struct {
    global const uchar *data, *supers;
    int super_offset, lane;
} Strip;

#define STRIP(n, lane) strip_at(data, supers, (n) - first, tiles, super_offset, lane)

INLINE Strip strip_at(
    global const uchar *data, global const uchar *supers,
    size_t n, int tiles, int super_offset, int lane
) {
    int columns = HAS_SUPERS * ((tiles + super_offset + SUPER_TILES - 1) / SUPER_TILES);
    supers += n * columns * SUPER_BYTES;
    Strip strip = {data + n * tiles * TILE_BYTES, supers, super_offset, lane};
    return strip;
}

INLINE Floats load_f16(global const uchar *at, int index) {
#if LANES == 1
    return vload_half(index, (global const half *)at);
#else
    return WIDE(vloada_half)(0, (global const half *)at + index);
#endif
}

#if FLOAT_TYPE

INLINE Floats tile_column(Strip strip, int tile, int column) {
    global const uchar *at = strip.data + tile * TILE_BYTES;
    int index = column * 16 + strip.lane;
#if FLOAT_TYPE == F32
    return *(global const Floats *)(at + 4 * index);
#elif FLOAT_TYPE == BF16
    return WIDE(as_float)(WIDE(convert_uint)(*(global const WIDE(ushort) *)(at + 2 * index)) << 16);
#else
    return load_f16(at, index);
#endif
}

#else

// Returns one of the tile's scales. Factor number SCALES is its minimum.
INLINE Floats tile_factor(Strip strip, int tile, int factor) {
    global const uchar *at = strip.data + tile * TILE_BYTES;
#if HAS_SUPERS
    int column = (tile + strip.super_offset) / SUPER_TILES;
    global const uchar *supers = strip.supers + column * SUPER_BYTES;
    Floats steps = WIDE(convert_float)(*(global const WIDE(char) *)(at + factor * 16 + strip.lane));
    return steps * load_f16(supers, factor / SCALES * 16 + strip.lane);
#else
    return load_f16(at, factor * 16 + strip.lane);
#endif
}

// Returns one plane's bits of a quad, in their places within the codes.
INLINE Words plane_field(Strip strip, int tile, int quad, int low_bit, int width, int offset) {
    global const uchar *plane = strip.data + tile * TILE_BYTES + offset;
    int vector = quad % width;
    global const uint *at = (global const uint *)plane + vector * 16 + strip.lane;
#if LANES > 4  // a tile starts on a multiple of only 16 bytes
    Words packed = WIDE(vload)(0, at);
#else
    Words packed = *(global const Words *)at;
#endif
    uint mask = 0x01010101u * ((1u << width) - 1);
    return ((packed >> (quad - vector)) & mask) << low_bit;
}

// Returns the codes of columns 4 * quad to 4 * quad + 3 of each row, a byte each.
INLINE Words tile_quad(Strip strip, int tile, int quad) {
    Words codes = plane_field(strip, tile, quad, PLANE0_LOW_BIT, PLANE0_WIDTH, PLANE0_OFFSET);
#if PLANE1_WIDTH
    codes |= plane_field(strip, tile, quad, PLANE1_LOW_BIT, PLANE1_WIDTH, PLANE1_OFFSET);
#endif
    return codes;
}

INLINE Floats quad_code(Words quad, int n) {
    return WIDE(convert_float)(WIDE(as_int)((quad >> (8 * n)) & 0xFFu));
}

INLINE Floats tile_column(Strip strip, int tile, int column) {
    Floats steps = quad_code(tile_quad(strip, tile, column / 4), column % 4) - (float)ZERO;
    Floats weights = steps * tile_factor(strip, tile, column * SCALES / BLOCK);
    return HAS_MINIMUM ? weights - tile_factor(strip, tile, SCALES) : weights;
}

#endif
