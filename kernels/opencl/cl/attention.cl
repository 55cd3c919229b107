// Attention over the paged cache. A row's context is cut into up to PARTS parts by its own length.
// Work-groups attend to the parts, and `join_parts` then joins their softmaxes.
//
// A query block is a sequence's rows between two multiples of BLOCK_ROWS. They have the same parts,
// and share the reading of them. A position that a row does not see gets a weight of exactly 0.
//
// Positions here count only this rank's own, if the cache is split.

#define CHUNK 64  // positions scored between two updates of a running softmax
#define CHUNK_QUADS (CHUNK / 4)
#define QUERIES (BLOCK_ROWS * MAX_HEADS)
#if SHARED == 1  // loads that may be issued together, as far as there are registers for them
#define KEYS_AHEAD 16
#define VALUES_AHEAD 32
#else
#define KEYS_AHEAD 2
#define VALUES_AHEAD 8
#endif

typedef struct { int origin, length; } Parts;

// Returns the last position that a row sees, or -1.
INLINE int last_seen(int position) { return held_before(position + 1, PAGE) - 1; }

INLINE Parts parts_of(int position, int window) {
    int first = position / BLOCK_ROWS * BLOCK_ROWS;
    int origin = max(first + 1 - window, 0) / CHUNK * CHUNK;
    int chunks = (first + BLOCK_ROWS - origin + PARTS * CHUNK - 1) / (PARTS * CHUNK);
    Parts parts = {origin, chunks * CHUNK};
    return parts;
}

// A query is one head of one row. A work-group has up to QUERIES, and a work item SHARED at a time.
typedef struct {
    // The spare quad keeps neighbouring queries in different banks.
    float4 scores[QUERIES][CHUNK_QUADS + 1], weights[QUERIES][CHUNK_QUADS + 1];
    float value_factors[CHUNK] __attribute__((aligned(16)));
    uint value_places[CHUNK] __attribute__((aligned(16)));  // in the cache, in units of 32 bytes
    int places[QUERIES], stops[QUERIES];  // among the step's queries, and in its sequence
    float peaks[QUERIES], totals[QUERIES], rescales[QUERIES];
} Shared;

// Scores one position for SHARED queries, starting with `first`.
INLINE void score(
    local Shared *shared, int first, int position, global const uchar *page, Entry entry,
    float scale, float latent_scale, int window, global const float8 *queries
) {
    float8 sums[SHARED], latent_sums[SHARED];
    global const float8 *own[SHARED];
    UNROLL for (int q = 0; q < SHARED; q++) {
        own[q] = queries + shared->places[first + q] * (OCTETS + LATENT_WIDTH / 8);
        sums[q] = latent_sums[q] = 0;
    }
    UNROLL_BY(KEYS_AHEAD) for (int n = 0; n < OCTETS; n++) {
        float8 key = load_octet(page + key_offset(entry, n));
        UNROLL for (int q = 0; q < SHARED; q++) sums[q] = MAD(own[q][n], key, sums[q]);
    }
    UNROLL_BY(KEYS_AHEAD) for (int n = 0; n < LATENT_WIDTH / 8; n++) {
        float8 latent = load_octet(page + value_offset(entry, 8 * n));
        UNROLL for (int q = 0; q < SHARED; q++)
            latent_sums[q] = MAD(own[q][OCTETS + n], latent, latent_sums[q]);
    }
    UNROLL for (int q = 0; q < SHARED; q++) {
        float score = sum8(sums[q]) * scale;
        if (LATENT_WIDTH) score += sum8(latent_sums[q]) * latent_scale;
        int stop = shared->stops[first + q];
        bool is_seen = stop - window <= position && position < stop;
        local float *scores = (local float *)shared->scores[first + q];
        scores[position % CHUNK] = is_seen ? score : -INFINITY;
    }
}

// Turns a chunk's scores into weights, and updates each query's running softmax.
INLINE void weigh(local Shared *shared, int queries) {
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(q, queries) {
        float4 peaks = shared->peaks[q];
        UNROLL for (int i = 0; i < CHUNK_QUADS; i++) peaks = fmax(peaks, shared->scores[q][i]);
        float peak = fmax(fmax(peaks.x, peaks.y), fmax(peaks.z, peaks.w));
        shared->rescales[q] = exp(shared->peaks[q] - peak);
        shared->peaks[q] = peak;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(at, queries * CHUNK_QUADS) {
        int q = at / CHUNK_QUADS, i = at % CHUNK_QUADS;
        float4 scores = shared->scores[q][i], shares = exp(scores - shared->peaks[q]);
        float4 weights = shares * ((local float4 *)shared->value_factors)[i];
        shared->weights[q][i] = select(weights, (float4)0, scores == -INFINITY);
        shared->scores[q][i] = shares;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(q, queries) {
        float4 sums = 0;
        UNROLL for (int i = 0; i < CHUNK_QUADS; i++) sums += shared->scores[q][i];
        float sum = (sums.x + sums.y) + (sums.z + sums.w);
        shared->totals[q] = MAD(shared->totals[q], shared->rescales[q], sum);
    }
}

// Adds a chunk's values, from `column` on, to the results of SHARED queries.
INLINE void add_values(
    local Shared *shared, int first, int queries, int column, bool is_first_chunk,
    global const uchar *cache, global float *partial
) {
    global const uchar *values = cache + column * ITEM_BYTES;
    Floats sums[SHARED];
    global Floats *results[SHARED];
    UNROLL for (int q = 0; q < SHARED; q++) {
        results[q] = (global Floats *)(partial + shared->places[first + q] * VALUE_WIDTH + column);
        sums[q] = 0;
        if (!is_first_chunk && first + q < queries)
            sums[q] = *results[q] * shared->rescales[first + q];
    }
    UNROLL_BY(VALUES_AHEAD) for (int t = 0; t < CHUNK; t++) {
        Floats value = load_lanes(values + (size_t)shared->value_places[t] * 32);
        UNROLL for (int q = 0; q < SHARED; q++) {
            local const float *weights = (local float *)shared->weights[first + q];
            sums[q] = MAD((Floats)weights[t], value, sums[q]);
        }
    }
    UNROLL for (int q = 0; q < SHARED; q++)
        if (first + q < queries) *results[q] = sums[q];
}

// A work-group for each part, KV head and query block, with up to MAX_HEADS query heads.
kernel void attend(
    global const int *step, CACHE, global const float8 *queries, int query_heads,
    int group, int head_offset, float scale, int window,
    global float *partial, global float2 *softmaxes
) {
    local Shared shared;
    int head_groups = (group + MAX_HEADS - 1) / MAX_HEADS;
    int part = get_group_id(0) / (heads * head_groups);
    int head = get_group_id(0) / head_groups % heads;
    int base = (first_head + head) * group - head_offset;
    int start_head = base + get_group_id(0) % head_groups * MAX_HEADS;
    int first = max(start_head, 0);
    int own_heads = min(min(start_head + MAX_HEADS, base + group), query_heads) - first;

    Row block = row_of(step, get_group_id(1)), row = row_of(step, block.block_start);
    int r = block.block_start, rows = block.block_rows;
    Parts parts = parts_of(max(last_seen(row.position), 0), window);
    int oldest = max(row.position + 1 - window, 0), newest = last_seen(row.position + rows - 1);
    int start = parts.origin + part * parts.length, stop = min(start + parts.length, newest + 1);
    if (start >= stop || own_heads <= 0) return;
    softmaxes += (size_t)part * step[0] * query_heads;
    partial += (size_t)part * step[0] * query_heads * VALUE_WIDTH;

    // Queries that fill up the last set repeat the one before them.
    int count = rows * own_heads, sets = (count + SHARED - 1) / SHARED;
    SHARED_LOOP(q, sets * SHARED) {
        int own = min(q, count - 1);
        shared.places[q] = (r + own / own_heads) * query_heads + first + own % own_heads;
        shared.stops[q] = last_seen(row.position + own / own_heads) + 1;
        shared.peaks[q] = -FLT_MAX, shared.totals[q] = 0;
    }
    for (int at = start; at < stop; at += CHUNK) {
        barrier(CLK_LOCAL_MEM_FENCE);
        SHARED_LOOP(i, sets * CHUNK) {
            // Other positions than these rows' own may hold anything.
            int t = i % CHUNK, read = global_position(clamp(at + t, oldest, newest));
            Entry entry = ENTRY_OF(row.pages, read, head);
            global uchar *page = page_at(cache, entry);
            float factor = scale * factor_of(cache, exponents, entry, 0);
            if (i < CHUNK) {
                for (int n = 0; n < VALUE_WIDTH; n += LINE / ITEM_BYTES)
                    prefetch_line(page + value_offset(entry, n));
                shared.value_factors[t] = factor_of(cache, exponents, entry, 1);
                shared.value_places[t] = (page + value_offset(entry, 0) - cache) / 32;
            }
            float latent_factor = LATENT_WIDTH ? scale * factor_of(cache, exponents, entry, 1) : 0;
            int set = i / CHUNK * SHARED;
            score(&shared, set, at + t, page, entry, factor, latent_factor, window, queries);
        }
        weigh(&shared, sets * SHARED);
        SHARED_LOOP(i, sets * (VALUE_WIDTH / LANES)) {
            int set = i / (VALUE_WIDTH / LANES), column = i % (VALUE_WIDTH / LANES) * LANES;
            add_values(&shared, set * SHARED, count, column, at == start, cache, partial);
        }
    }
    SHARED_LOOP(q, count) softmaxes[shared.places[q]] = (float2)(shared.peaks[q], shared.totals[q]);
}

typedef struct { float4 sums; float peak, total; } Softmax;

// Joins the parts of the quad of results that is at `at` among all of the step's.
INLINE Softmax join(
    global const int *step, global const float4 *partial, global const float2 *softmaxes,
    int window, global const float *sinks, int row, int at, int row_quads
) {
    int position = last_seen(row_of(step, row).position);
    Parts cut = parts_of(max(position, 0), window);
    int parts = (position - cut.origin + cut.length) / cut.length;
    float2 softmax[PARTS];
    float4 results[PARTS];
    size_t quads = (size_t)step[0] * row_quads;
    float sink = sinks ? sinks[at % row_quads / (VALUE_WIDTH / 4)] : -FLT_MAX;
    Softmax whole = {(float4)0, sink, 0};
    // All are read before any is used, so that their latencies overlap.
    UNROLL for (int part = 0; part < PARTS; part++) {
        softmax[part] = (float2)(-FLT_MAX, 0), results[part] = 0;
        if (part >= parts) continue;
        softmax[part] = softmaxes[part * (quads / (VALUE_WIDTH / 4)) + at / (VALUE_WIDTH / 4)];
        results[part] = partial[part * quads + at];
    }
    UNROLL for (int part = 0; part < PARTS; part++) whole.peak = fmax(whole.peak, softmax[part].x);
    if (sinks) whole.total = exp(sink - whole.peak);
    UNROLL for (int part = 0; part < PARTS; part++) {
        if (part >= parts) continue;
        float share = exp(softmax[part].x - whole.peak);
        whole.total = MAD(softmax[part].y, share, whole.total);
        whole.sums = MAD(results[part], (float4)share, whole.sums);
    }
    return whole;
}

// It also quantises its result.
kernel void join_parts(
    global const int *step, global const float4 *partial, global const float2 *softmaxes,
    int window, global const float *sinks,
    global float4 *out, global Quantized *quantized, int blocks
) {
    Span span = own_span(blocks);
    SHARED_LOOP(i, 8 * span.blocks) {
        int at = 8 * span.start + i, r = get_group_id(1);
        Softmax whole = join(step, partial, softmaxes, window, sinks, r, at, 8 * blocks);
        out[at] = whole.sums / whole.total;
    }
    quantize((global float8 *)out + 4 * span.start, quantized + span.start, span.blocks);
}

// For a split cache. A query that has seen no position gets zeros, and a finite log-sum-exp.
kernel void join_with_lse(
    global const int *step, global const float4 *partial, global const float2 *softmaxes,
    int window, global const float *sinks, global float4 *out, int out_quads
) {
    int i = get_global_id(0), r = get_global_id(1), head_quads = (VALUE_WIDTH + LSE_WIDTH) / 4;
    if (i >= out_quads) return;
    int quads = out_quads / head_quads * (VALUE_WIDTH / 4), column = i % head_quads;
    int at = r * quads + i / head_quads * (VALUE_WIDTH / 4) + min(column, VALUE_WIDTH / 4 - 1);
    Softmax whole = join(step, partial, softmaxes, window, sinks, r, at, quads);
    float total = whole.total == 0 ? 1 : whole.total, lse = fmax(whole.peak, -1e30f) + log(total);
    out[r * out_quads + i] = column < VALUE_WIDTH / 4 ? whole.sums / total : (float4)lse;
}
