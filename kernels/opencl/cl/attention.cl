// Rope, and attention over the paged cache. A row's context is cut into up to PARTS parts by
// its own length. Work-groups attend to the parts, and `join_parts` then joins their softmaxes.

#define CHUNK 64  // positions scored between two updates of a running softmax
#define MIN_PART 128

// A buffer holds `heads` of the cache from `first_head` on, as [page, head, place, key and value].
// Each of those is f16; or if IS_QUANTIZED, int8 and then its scale.
// An f16 key or value is multiplied by 2 ** exponent, which is 1 unless it would overflow f16.
// `exponents` is an int that says whether any is not 0, and then [slot, head, key and value].
#define CACHE global uchar *cache, global uchar *exponents, int first_head, int heads, int width, \
    int cache_group, int cache_groups
#define SLOT(position) \
    (step[row.pages + (position) / PAGE * cache_groups + cache_group] * PAGE + (position) % PAGE)
#define SIDE_BYTES (IS_QUANTIZED ? width + 4 : 2 * width)

INLINE size_t entry(int slot, int head, int heads, int width) {
    return (((size_t)(slot / PAGE) * heads + head) * PAGE + slot % PAGE) * 2 * SIDE_BYTES;
}

INLINE size_t exponent_at(int slot, int head, int heads) {
    return sizeof(int) + ((size_t)slot * heads + head) * 2;
}

INLINE float power_of_two(int exponent) { return as_float((exponent + 127) << 23); }

INLINE float8 load_octet(global const uchar *side, int n) {
#if IS_QUANTIZED
    return convert_float8(vload8(n, (global const char *)side));
#else
    return vloada_half8(n, (global const half *)side);
#endif
}

INLINE float scale_of(global const uchar *side, int width) {
    return IS_QUANTIZED ? *(global const float *)(side + width) : 1.0f;
}

// Returns the exponent. If any of x is not finite, all that is read back is NaN.
INLINE int store_side(global const float16 *x, global uchar *side, int width) {
    float16 peaks = 1e-30f;
    for (int i = 0; i < width / 16; i++)
        peaks = fmax(peaks, select(fabs(x[i]), (float16)INFINITY, isnan(x[i])));
    float peak = max16(peaks);
    if (isinf(peak)) peak = NAN;
    int exponent = 0;
#if IS_QUANTIZED
    float scale = *(global float *)(side + width) = peak / 127.0f;
    for (int i = 0; i < width / 16; i++)
        vstore16(convert_char16(rint(x[i] / scale)), i, (global char *)side);
#else
    for (; peak > 65504.0f; peak *= 0.5f) exponent++;
    float factor = isnan(peak) ? peak : power_of_two(-exponent);
    for (int i = 0; i < width / 16; i++) vstorea_half16_rte(x[i] * factor, i, (global half *)side);
#endif
    return exponent;
}

// Adds a head's bias, applies its norm if it has one, and rotates it by position, in place.
INLINE void prepare_head(
    global float16 *x, global const float16 *bias, global const float16 *norm,
    int norm_size, float epsilon, global const float *rotation, int vectors
) {
    float16 squares = 0;
    for (int i = 0; i < vectors; i++) {
        if (bias) x[i] += bias[i];
        squares = MAD(x[i], x[i], squares);
    }
    float factor = norm ? 1.0f / sqrt(sum16(squares) / norm_size + epsilon) : 1.0f;
    for (int i = 0, j = vectors / 2; j < vectors; i++, j++) {
        float16 a = x[i], b = x[j], cosine = vload16(i, rotation), sine = vload16(j, rotation);
        if (norm) a = a * factor * norm[i], b = b * factor * norm[j];
        x[i] = a * cosine - b * sine;
        x[j] = b * cosine + a * sine;
    }
}

// A work item for each row and head: first the cache's, then the queries'.
kernel void rope_store(
    global const int *step, CACHE, int cache_heads, int query_heads, int rope_start,
    global float16 *queries, global float16 *keys, global float16 *values,
    global const float16 *query_bias, global const float16 *key_bias,
    global const float16 *value_bias, global const float16 *query_norm,
    global const float16 *key_norm, int norm_size, float epsilon
) {
    int n = get_global_id(0), r = get_global_id(1), vectors = width / 16;
    Row row = row_of(step, r);
    global const float *rotation = (global const float *)step + row.rotations + rope_start;
    if (n >= heads) {
        int own = (n - heads) * vectors;
        if (n - heads >= query_heads) return;
        queries += r * query_heads * vectors + own;
        query_bias += query_bias ? own : 0;
        prepare_head(queries, query_bias, query_norm, norm_size, epsilon, rotation, vectors);
        for (int i = 0; i < vectors; i++) queries[i] *= rotation[width];
        return;
    }
    int own = (first_head + n) * vectors, at = r * cache_heads * vectors + own;
    key_bias += key_bias ? own : 0;
    prepare_head(keys + at, key_bias, key_norm, norm_size, epsilon, rotation, vectors);
    int slot = SLOT(row.position);
    cache += entry(slot, n, heads, width);
    for (int i = 0; value_bias && i < vectors; i++) values[at + i] += value_bias[own + i];
    global uchar *own_exponents = exponents + exponent_at(slot, n, heads);
    own_exponents[0] = store_side(keys + at, cache, width);
    own_exponents[1] = store_side(values + at, cache + SIDE_BYTES, width);
    if (own_exponents[0] || own_exponents[1]) atomic_or((global int *)exponents, 1);
}

INLINE int part_length(int seen) {
    return max((seen + PARTS * CHUNK - 1) / (PARTS * CHUNK) * CHUNK, MIN_PART);
}

// Turns scores into weights, and updates their (maximum, sum). Returns the older ones' rescaling.
INLINE float weigh(local float16 *scores, local float2 *softmax) {
    float16 peaks = softmax->x, sums = 0;
    for (int i = 0; i < CHUNK / 16; i++) peaks = fmax(peaks, scores[i]);
    float peak = max16(peaks), rescale = exp(softmax->x - peak);
    for (int i = 0; i < CHUNK / 16; i++) sums += scores[i] = exp(scores[i] - peak);
    *softmax = (float2)(peak, MAD(softmax->y, rescale, sum16(sums)));
    return rescale;
}

// A work-group for each row, part and KV head, with up to MAX_HEADS of its query heads.
kernel void attend(
    global const int *step, CACHE, global const float8 *queries, int query_heads,
    int group, int head_offset, float scale, int window,
    global float8 *partial, global float2 *softmaxes
) {
    local float16 scores[MAX_HEADS * CHUNK / 16];
    local float2 softmax[MAX_HEADS];
    local float rescales[MAX_HEADS];
    local int slots[CHUNK];
    local float *each = (local float *)scores;

    int head_groups = (group + MAX_HEADS - 1) / MAX_HEADS;
    int r = get_group_id(1), octets = width / 8;
    int part = get_group_id(0) / (heads * head_groups);
    int head = get_group_id(0) / head_groups % heads;
    int base = (first_head + head) * group - head_offset;
    int start_head = base + get_group_id(0) % head_groups * MAX_HEADS;
    int first = max(start_head, 0);
    int own_heads = min(min(start_head + MAX_HEADS, base + group), query_heads) - first;
    Row row = row_of(step, r);
    int seen = min(row.position + 1, window), length = part_length(seen);
    int start = row.position + 1 - seen + part * length;
    int stop = min(start + length, row.position + 1);
    if (start >= stop || own_heads <= 0) return;
    size_t place = ((size_t)part * get_num_groups(1) + r) * query_heads + first;
    queries += (r * query_heads + first) * octets;
    partial += place * octets;
    bool has_exponents = *(global int *)exponents;

    SHARED_LOOP(h, own_heads) softmax[h] = (float2)(-FLT_MAX, 0);
    for (int at = start; at < stop; at += CHUNK) {
        int count = min(stop - at, CHUNK);
        SHARED_LOOP(i, own_heads * CHUNK) {
            int h = i / CHUNK, t = i % CHUNK;
            each[i] = -INFINITY;
            if (t >= count) continue;
            int slot = SLOT(at + t);
            global const uchar *key = cache + entry(slot, head, heads, width);
            float8 sums = 0;
            for (int n = 0; n < octets; n++)
                sums = MAD(queries[h * octets + n], load_octet(key, n), sums);
            each[i] = sum8(sums) * scale * scale_of(key, width);
            if (has_exponents) each[i] *= power_of_two(exponents[exponent_at(slot, head, heads)]);
            if (h == 0) slots[t] = slot;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        SHARED_LOOP(h, own_heads) {
            rescales[h] = weigh(scores + h * CHUNK / 16, softmax + h);
            for (int t = 0; has_exponents && t < count; t++) {
                int exponent = exponents[exponent_at(slots[t], head, heads) + 1];
                each[h * CHUNK + t] *= power_of_two(exponent);
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        SHARED_LOOP(i, own_heads * octets) {
            int h = i / octets;
            float8 sums = at == start ? (float8)0 : partial[i] * rescales[h];
            for (int t = 0; t < count; t++) {
                global const uchar *value = cache + entry(slots[t], head, heads, width) + SIDE_BYTES;
                float8 weight = each[h * CHUNK + t] * scale_of(value, width);
                sums = MAD(weight, load_octet(value, i % octets), sums);
            }
            partial[i] = sums;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    SHARED_LOOP(h, own_heads) softmaxes[place + h] = softmax[h];
}

// A work item for each row and block of its result, which it also quantises.
kernel void join_parts(
    global const int *step, global const float16 *partial, global const float2 *softmaxes,
    int query_heads, int width, int window, global float16 *out, global Quantized *quantized
) {
    int block = get_global_id(0), r = get_global_id(1), rows = get_global_size(1);
    int blocks = query_heads * width / BLOCK;
    if (block >= blocks) return;
    int seen = min(row_of(step, r).position + 1, window), length = part_length(seen);
    int parts = (seen + length - 1) / length;
    softmaxes += r * query_heads + block * BLOCK / width;

    float peak = -FLT_MAX, total = 0;
    float16 low = 0, high = 0;
    for (int part = 0; part < parts; part++)
        peak = fmax(peak, softmaxes[part * rows * query_heads].x);
    for (int part = 0; part < parts; part++) {
        float2 softmax = softmaxes[part * rows * query_heads];
        float share = exp(softmax.x - peak);
        size_t at = 2 * (((size_t)part * rows + r) * blocks + block);
        total = MAD(softmax.y, share, total);
        low = MAD(partial[at], (float16)share, low);
        high = MAD(partial[at + 1], (float16)share, high);
    }
    int at = r * blocks + block;
    out[2 * at] = low /= total;
    out[2 * at + 1] = high /= total;
    quantize_block(low, high, quantized + at);
}
