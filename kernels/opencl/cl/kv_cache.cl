// The paged KV cache, and the kernel that fills it.
//
// A buffer holds `heads` of it from `first_head` on, as [page, head]. One head of a page has its
// keys as [octet, place], so that neighbouring positions are read together, and then its values as
// [place, column]. They are f16; or if IS_QUANTIZED, int8, with scales as [place, key and value].
//
// An f16 key or value is multiplied by 2 ** exponent, which is 1 unless it would overflow f16.
// `exponents` is [page, head, place, key and value]. What is stored is always finite: a NaN goes
// into the scale or the exponent.

#define CACHE global uchar *cache, global uchar *exponents, int first_head, int heads, \
    int cache_group, int cache_groups
#define OCTETS (WIDTH / 8)
#define VALUE_WIDTH (LATENT_WIDTH ? LATENT_WIDTH : WIDTH)
#define VALUE_OCTETS (VALUE_WIDTH / 8)
#define ITEM_BYTES (IS_QUANTIZED ? 1 : 2)
#define KEYS_BYTES (PAGE * WIDTH * ITEM_BYTES)
#define SIDES_BYTES (KEYS_BYTES + PAGE * VALUE_WIDTH * ITEM_BYTES)
#define PAGE_BYTES (SIDES_BYTES + IS_QUANTIZED * PAGE * 8)
#define NAN_EXPONENT 255

// Where one head of one position is.
typedef struct { int page, place; } Entry;  // `page` counts the heads too

// Of every PERIOD pages, this rank holds HELD from FIRST_HELD on; see `CacheShard`. This counts its
// own pages or positions that come before one.
INLINE int held_before(int index, int per_page) {
    int period = PERIOD * per_page, own = HELD * per_page;
    if (PERIOD == 1) return index;
    return index / period * own + clamp(index % period - FIRST_HELD * per_page, 0, own);
}

INLINE int local_page(int page) {
    if (PERIOD == 1) return page;
    return held_before(page + 1, 1) > held_before(page, 1) ? held_before(page + 1, 1) : 0;
}

// Takes a position among the rank's own, and returns it as one in the sequence.
INLINE int global_position(int own) {
    if (PERIOD == 1) return own;
    return (own / (HELD * PAGE) * PERIOD + FIRST_HELD) * PAGE + own % (HELD * PAGE);
}

#define ENTRY_OF(pages, position, head) (Entry){ \
    local_page(step[(pages) + (position) / PAGE * cache_groups + cache_group]) * heads + (head), \
    (position) % PAGE}

INLINE global uchar *page_at(global uchar *cache, Entry entry) {
    return cache + (size_t)entry.page * PAGE_BYTES;
}

INLINE int key_offset(Entry entry, int octet) {
    return (octet * PAGE + entry.place) * 8 * ITEM_BYTES;
}

INLINE int value_offset(Entry entry, int column) {
    return KEYS_BYTES + (entry.place * VALUE_WIDTH + column) * ITEM_BYTES;
}

INLINE global float *scales_at(global uchar *cache, Entry entry) {
    return (global float *)(page_at(cache, entry) + SIDES_BYTES) + 2 * entry.place;
}

INLINE global uchar *exponents_at(global uchar *exponents, Entry entry) {
    return exponents + ((size_t)entry.page * PAGE + entry.place) * 2;
}

INLINE float power_of_two(int exponent) { return as_float((exponent + 127) << 23); }

// Returns what the stored key (side 0) or value (side 1) is to be multiplied by.
INLINE float factor_of(global uchar *cache, global uchar *exponents, Entry entry, int side) {
    if (IS_QUANTIZED) return scales_at(cache, entry)[side];
    int exponent = exponents_at(exponents, entry)[side];
    return exponent == NAN_EXPONENT ? NAN : power_of_two(exponent);
}

INLINE float8 load_octet(global const uchar *at) {
#if IS_QUANTIZED
    return convert_float8(*(global const char8 *)at);
#else
    uint4 bits = *(global const uint4 *)at;
    return vload_half8(0, (const half *)&bits);
#endif
}

INLINE Floats load_lanes(global const uchar *at) {
#if IS_QUANTIZED
    return WIDE(convert_float)(*(global const WIDE(char) *)at);
#else
    return load_halves(at);
#endif
}

INLINE void store_side(
    local const float8 *x, global uchar *cache, global uchar *exponents, Entry entry, int side
) {
    int octets = side ? VALUE_OCTETS : OCTETS;
    uint8 peaks = as_uint(1e-30f);
    for (int i = 0; i < octets; i++) peaks = max(peaks, magnitudes(x[i]));
    float peak = max_magnitude(peaks), scale = isfinite(peak) ? peak / 127.0f : NAN;
    int exponent = isfinite(peak) ? 0 : NAN_EXPONENT;
    for (; isfinite(peak) && peak > 65504.0f; peak *= 0.5f) exponent++;

    SHARED_LOOP(i, octets) {
        int offset = side ? value_offset(entry, 8 * i) : key_offset(entry, i);
        global uchar *at = page_at(cache, entry) + offset;
#if IS_QUANTIZED
        *(global char8 *)at = convert_char8(rint(x[i] / scale));
        if (i == 0) scales_at(cache, entry)[side] = scale;
#else
        float8 stored = isfinite(peak) ? x[i] * power_of_two(-exponent) : (float8)0;
        vstorea_half8_rte(stored, 0, (global half *)at);
        if (i == 0) exponents_at(exponents, entry)[side] = exponent;
#endif
    }
}

// A work-group for each row and head: first the keys, then the values, then any queries. It adds
// the head's bias, applies its norm, and rotates it by position unless it is a value.
kernel void rope_store(
    global const int *step, CACHE, int cache_heads, int query_heads, int rope_start,
    global float8 *queries, global const float8 *keys, global const float8 *values,
    global const float8 *query_bias, global const float8 *key_bias,
    global const float8 *value_bias, global const float8 *query_norm,
    global const float8 *key_norm, int norm_size, float epsilon, int norms_values
) {
    local float8 given[OCTETS + LATENT_WIDTH / 8], rotated[OCTETS + LATENT_WIDTH / 8];
    int n = get_group_id(0), r = get_group_id(1), side = keys ? min(n / heads, 2) : 2;
    bool is_query = side == 2, is_value = side == 1;
    int octets = is_value ? VALUE_OCTETS : OCTETS;
    int head = keys ? n - side * heads : n, own = (is_query ? head : first_head + head) * octets;
    int at = r * (is_query ? query_heads : cache_heads) * octets + own;
    global const float8 *x = is_query ? queries : is_value ? values : keys;
    global const float8 *bias = is_query ? query_bias : is_value ? value_bias : key_bias;
    global const float8 *norm = is_query ? query_norm : key_norm;
    Row row = row_of(step, r);
    Entry entry = ENTRY_OF(row.pages, row.position, head);
    global const float *rotation = (global const float *)step + row.rotations + rope_start;

    SHARED_LOOP(i, octets) given[i] = bias ? x[at + i] + bias[own + i] : x[at + i];
    barrier(CLK_LOCAL_MEM_FENCE);
    float8 squares = 0;
    for (int i = 0; i < OCTETS; i++) squares = MAD(given[i], given[i], squares);
    float factor = norm ? 1.0f / sqrt(sum8(squares) / norm_size + epsilon) : 1.0f;
    SHARED_LOOP(i, is_value ? octets : 0) rotated[i] = norms_values ? given[i] * factor : given[i];
    SHARED_LOOP(i, is_value ? 0 : OCTETS / 2) {
        int j = i + OCTETS / 2;
        float8 a = given[i], b = given[j], cosine = vload8(i, rotation), sine = vload8(j, rotation);
        if (norm) a = a * factor * norm[i], b = b * factor * norm[j];
        rotated[i] = a * cosine - b * sine;
        rotated[j] = b * cosine + a * sine;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (is_query) SHARED_LOOP(i, OCTETS) queries[at + i] = rotated[i] * rotation[WIDTH];
    else store_side(rotated, cache, exponents, entry, side);
}
