// Reads the tiles of any weight format. A work item takes LANES of a strip's 16 rows.
// The format's macros are the fields of `FormatConstants` in kernels/formats.py.

#define EACH_BYTE 0x01010101u

// A matrix may need several buffers. One of them holds its strips from `first` up to `last`.
typedef struct {
    global const uchar *data, *supers;
    global const ushort *grid;
    int first, last, tiles, super_offset;
} MatrixBuffer;

// A kernel takes it as separate arguments, whose names end in `n`.
#define MATRIX_ARGS(n) global const uchar *data##n, global const uchar *supers##n, \
    global const ushort *grid##n, int first##n, int last##n, int tiles##n, int super_offset##n
#define MATRIX(n) {data##n, supers##n, grid##n, first##n, last##n, tiles##n, super_offset##n}

typedef struct {
    global const uchar *data, *supers;
    global const ushort *grid;
    int super_offset, lane;
} Strip;

INLINE bool holds(MatrixBuffer matrix, int strip) {
    return matrix.first <= strip && strip < matrix.last;
}

INLINE Strip strip_at(MatrixBuffer matrix, int strip, int lane) {
    size_t n = strip - matrix.first;
    int columns = (matrix.tiles + matrix.super_offset + SUPER_TILES - 1) / SUPER_TILES;
    Strip found = {
        matrix.data + n * matrix.tiles * TILE_BYTES,
        matrix.supers + HAS_SUPERS * n * columns * SUPER_BYTES,
        matrix.grid,
        matrix.super_offset,
        lane,
    };
    return found;
}

INLINE Floats load_f16(global const uchar *at, int index) { return load_halves(at + 2 * index); }

INLINE Floats load_bf16(global const uchar *at, int index) {
    return WIDE(as_float)(WIDE(convert_uint)(*(global const WIDE(ushort) *)(at + 2 * index)) << 16);
}

#if FLOAT_TYPE

INLINE Floats tile_column(Strip strip, int tile, int column) {
    global const uchar *at = strip.data + tile * TILE_BYTES;
    int index = column * 16 + strip.lane;
#if FLOAT_TYPE == F32
    return *(global const Floats *)(at + 4 * index);
#elif FLOAT_TYPE == BF16
    return load_bf16(at, index);
#else
    return load_f16(at, index);
#endif
}

#else

INLINE Floats load_scales(global const uchar *at, int index) {
    return HALF_TYPE == BF16 ? load_bf16(at, index) : load_f16(at, index);
}

INLINE Words load_bytes(Strip strip, int tile, int vector) {
    global const uchar *at = strip.data + tile * TILE_BYTES + vector * 16 + strip.lane;
    return WIDE(convert_uint)(*(global const WIDE(uchar) *)at);
}

// `offset` is in bytes from the tile's start.
INLINE Words load_words(Strip strip, int tile, int offset) {
    global const uint *at = (global const uint *)(strip.data + tile * TILE_BYTES + offset);
#if LANES > 4  // a tile starts on a multiple of only 16 bytes
    return WIDE(vload)(0, at + strip.lane);
#else
    return *(global const Words *)(at + strip.lane);
#endif
}

INLINE Words field(Words word, int first, int bits) {
    return (word >> first) & ((1u << bits) - 1);
}

#ifdef GRID_WIDTH  // see grid_formats.py

// Returns the parity of each 8 weights' signs, in bits 0, 2, 4 and 6.
INLINE Words parities(Words plane) {
    plane ^= plane >> 16;
    plane ^= plane >> 8;
    return (plane ^ (plane >> 1)) & 0x55u;
}

INLINE Words tile_header(Strip strip, int tile) {
    Words header = 0;
    UNROLL for (int n = 0; n < GRID_HEADER_BYTES; n++) header |= load_bytes(strip, tile, n) << 8 * n;
    if (GRID_SIGN_BITS != EVEN_SIGNS) return header;
    Words freed = parities(load_words(strip, tile, GRID_SIGNS_OFFSET));
    freed = (freed | freed >> 1) & 0x33u;
    return header << 4 | field(freed | freed >> 2, 0, 4);
}

INLINE Words quad_signs(Strip strip, int tile, int quad) {
    if (GRID_SIGN_BITS < EVEN_SIGNS) {
        int bit = GRID_FIRST_SIGN_BIT + quad * GRID_SIGN_BITS / 8;
        return field(tile_header(strip, tile), bit, 1) * EACH_BYTE;
    }
    Words plane = load_words(strip, tile, GRID_SIGNS_OFFSET);
    if (GRID_SIGN_BITS == EVEN_SIGNS) plane ^= parities(plane);
    return (plane >> quad) & EACH_BYTE;
}

INLINE Words quad_codes(Strip strip, int tile, int quad) {
    int entry = quad * 4 / GRID_WIDTH, high_bits = GRID_INDEX_BITS - 8;
    Words low = load_words(strip, tile, GRID_HEADER_BYTES * 16 + entry / 4 * 64);
    Words high = field(tile_header(strip, tile), GRID_FIRST_INDEX_BIT + entry * high_bits, high_bits);
    uint each[LANES];
    STORE(field(low, entry % 4 * 8, 8) | high << 8, each);
    UNROLL for (int n = 0; n < LANES; n++) each[n] = strip.grid[each[n]];
    Words levels = LOAD(each) | LOAD(each) << 12;
    levels = GRID_WIDTH == 4 ? levels & 7 * EACH_BYTE : (levels >> quad % 2 * 2) & 3 * EACH_BYTE;
    return levels | quad_signs(strip, tile, quad) << 3;
}

INLINE Floats own_factor(Strip strip, int tile, int factor) {
    Words stored = field(tile_header(strip, tile), factor * GRID_SCALE_BITS, GRID_SCALE_BITS);
    return WIDE(convert_float)(WIDE(as_int)(2 * stored + 1)) * (1.0f / GRID_DIVISOR);
}

#else

// Returns one plane's bits of a quad, in their places within the codes.
INLINE Words plane_field(Strip strip, int tile, int quad, int low_bit, int width, int offset) {
    int vector = quad % width;
    Words packed = load_words(strip, tile, offset + vector * 64);
    return ((packed >> (quad - vector)) & EACH_BYTE * ((1u << width) - 1)) << low_bit;
}

INLINE Words quad_codes(Strip strip, int tile, int quad) {
    Words codes = plane_field(strip, tile, quad, PLANE0_LOW_BIT, PLANE0_WIDTH, PLANE0_OFFSET);
#if PLANE1_WIDTH
    codes |= plane_field(strip, tile, quad, PLANE1_LOW_BIT, PLANE1_WIDTH, PLANE1_OFFSET);
#endif
    return codes;
}

// Returns a factor without its super-scale. See `IntegerFormat.factor_values`.
INLINE Floats own_factor(Strip strip, int tile, int factor) {
    global const uchar *at = strip.data + tile * TILE_BYTES;
#if FACTOR_TYPE == INT8
    return WIDE(convert_float)(*(global const WIDE(char) *)(at + factor * 16 + strip.lane));
#elif FACTOR_TYPE == UINT4
    Words pair = load_bytes(strip, tile, factor / 2);
    return WIDE(convert_float)(WIDE(as_int)(field(pair, factor % 2 * 4, 4)));
#elif FACTOR_TYPE == E8M0
    return WIDE(as_float)(load_bytes(strip, tile, factor) << 23) * 0.5f;
#elif FACTOR_TYPE == E4M3  // not by way of a subnormal float, which a GPU may take for zero
    Words stored = load_bytes(strip, tile, factor), exponent = stored >> 3;
    Words mantissa = (stored & 7u) | min(exponent, (Words)1) << 3;
    return WIDE(convert_float)(mantissa << max(exponent, (Words)1)) * 0x1p-11f;
#else
    return load_scales(at, factor * 16 + strip.lane);
#endif
}

#endif

// Returns one of the tile's scales. Its minimums are numbered after them.
INLINE Floats tile_factor(Strip strip, int tile, int factor) {
#if HAS_SUPERS
    global const uchar *at = strip.supers + (tile + strip.super_offset) / SUPER_TILES * SUPER_BYTES;
#if FACTOR_TYPE == E4M3
    Floats super = *(global const Floats *)(at + 4 * strip.lane);
#else
    Floats super = load_scales(at, factor / SCALES * 16 + strip.lane);
#endif
    return own_factor(strip, tile, factor) * super;
#else
    return own_factor(strip, tile, factor);
#endif
}

// Each byte of the result is that of `ones` if its code has this bit, and else that of `zeros`.
INLINE Words pick(Words codes, int bit, Words zeros, Words ones) {
    Words has_bit = (codes >> bit) & EACH_BYTE;
    return bitselect(zeros, ones, (has_bit << 8) - has_bit);
}

// Looks up among the four entries in a word of the table, without reading memory.
INLINE Words among_four(Words codes, uint word) {
#define ENTRY(n) (Words)((word >> 8 * n & 0xFFu) * EACH_BYTE)
    return pick(codes, 1, pick(codes, 0, ENTRY(0), ENTRY(1)), pick(codes, 0, ENTRY(2), ENTRY(3)));
}

// Returns columns 4 * quad to 4 * quad + 3 of each row, a byte each, counted from ZERO.
INLINE Words tile_quad(Strip strip, int tile, int quad) {
    Words codes = quad_codes(strip, tile, quad);
    if (!TABLE_BITS) return codes;
    Words low = among_four(codes, TABLE0);
    if (TABLE_BITS <= 2) return low;
    low = pick(codes, 2, low, among_four(codes, TABLE1));
    if (TABLE_BITS == 3) return low;
    return pick(codes, 3, low, pick(codes, 2, among_four(codes, TABLE2), among_four(codes, TABLE3)));
}

INLINE Floats quad_code(Words quad, int n) {
    return WIDE(convert_float)(WIDE(as_int)((quad >> (8 * n)) & 0xFFu));
}

INLINE Floats tile_column(Strip strip, int tile, int column) {
    Floats steps = quad_code(tile_quad(strip, tile, column / 4), column % 4) - (float)ZERO;
    int part = column * SCALES / BLOCK;
    Floats weights = steps * tile_factor(strip, tile, part);
    return HAS_MINIMUM ? weights - tile_factor(strip, tile, SCALES + part) : weights;
}

#endif
