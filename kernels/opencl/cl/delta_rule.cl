// The gated delta rule, row by row. The columns of a head's state are independent, so a work-group
// takes a strip of 16, and keeps it in registers from a segment's first row to its last.
//
// The key's channels are cut into PARTS, whose sums are then added in order. On a GPU, a work item
// has one column of one part. On a processor, it has the whole strip. The bits are the same.

#define DEPTH (KEY_WIDTH / PARTS)  // channels in a part
#define VALUE_WIDTH (floats / KEY_WIDTH)
#define STRIPS (VALUE_WIDTH / 16)
#define DECAYS (DECAYS_PER_CHANNEL ? KEY_WIDTH : 1)
#define CHUNK (KEY_WIDTH < 1024 ? 1024 / KEY_WIDTH : 1)  // rows brought to local memory together

#if ITEMS == 1
typedef float16 Columns;
#define OWN_PARTS PARTS
#define EACH_CHANNEL for (int i = 0; i < DEPTH; i++) UNROLL for (int p = 0; p < PARTS; p++)
#else
typedef float Columns;
#define OWN_PARTS 1
#define EACH_CHANNEL UNROLL for (int i = 0, p = 0; i < DEPTH; i++)
#endif
#define ACROSS (ITEMS * OWN_PARTS / PARTS)  // work items across a strip
#define CHANNEL ((part + p) * DEPTH + i)

// In memory, a head is [strip, channel of a part, part, column], so work items read side by side.
#define IN_MEMORY(slot) \
    ((global Columns *)(STATE_AT(slot, head) + strip * KEY_WIDTH * 16) + item) \
    [(i * OWN_PARTS + p) * ITEMS]

// Widths are of rows, in floats. `first_decay` and `first_beta` are the first head's columns.
#define INPUTS global const float *queries, global const float *keys, int keys_width, \
    int group, int head_offset, global const float *values, int values_width, \
    global const float *decays, int decays_width, int first_decay, \
    global const float *betas, int betas_width, int first_beta

// One head's inputs, either in the step's buffers or as a draft row left them.
typedef struct { global const float *query, *key, *value, *decay, *beta; } Given;

// A draft row keeps its key, and then these. It needs no query, since it has given its result.
#define KEPT_VALUE KEY_WIDTH
#define KEPT_BETA (KEPT_VALUE + VALUE_WIDTH)
#define KEPT_DECAY (KEPT_BETA + 16)

// Rows count from the segment's first. Those before it are the accepted drafts.
INLINE Given given_at(Scan scan, int n, int head, STATE, INPUTS) {
    if (n < 0) {
        global const float *key = DRAFT_AT(scan.slot, scan.accepted + n, head);
        Given draft = {key, key, key + KEPT_VALUE, key + KEPT_DECAY, key + KEPT_BETA};
        return draft;
    }
    int row = scan.row + n, own = first_head + head;
    int key_at = row * keys_width + (own + head_offset) / group * KEY_WIDTH;
    Given given = {
        queries + key_at,
        keys + key_at,
        values + row * values_width + own * VALUE_WIDTH,
        decays + row * decays_width + first_decay + own * DECAYS,
        betas + row * betas_width + first_beta + own,
    };
    return given;
}
#define GIVEN_AT(n) given_at( \
    scan, n, head, states, kept, first_head, heads, floats, draft_floats, \
    queries, keys, keys_width, group, head_offset, values, values_width, \
    decays, decays_width, first_decay, betas, betas_width, first_beta \
)

INLINE float inverse_length(global const float16 *x) {
    float16 squares = 0;
    for (int i = 0; i < KEY_WIDTH / 16; i++) squares = MAD(x[i], x[i], squares);
    return 1.0f / sqrt(sum16(squares) + L2_EPSILON);
}

INLINE Columns add_parts(local const Columns *parts) {
    Columns total = parts[0];
    UNROLL for (int p = 1; p < PARTS; p++) total += parts[p * ACROSS];
    return total;
}

// A work-group for each segment, head and strip.
kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void delta_rule(
    global const int *step, STATE, INPUTS, float scale, global float *out
) {
    local float4 query[CHUNK][KEY_WIDTH / 4], key[CHUNK][KEY_WIDTH / 4];
    local float decay[CHUNK][DECAYS] __attribute__((aligned(16)));
    local float query_factor[CHUNK], key_factor[CHUNK], beta[CHUNK];
    local Columns value[CHUNK][ACROSS], recalled[PARTS * ACROSS], results[PARTS * ACROSS];

    int head = get_group_id(0) / STRIPS, strip = get_group_id(0) % STRIPS;
    int item = get_local_id(0), part = item / ACROSS, column = item % ACROSS;
    Scan scan = scan_of(step, get_group_id(1));
    int committed = scan.rows - scan.drafts;
    out += scan.row * values_width + (first_head + head) * VALUE_WIDTH + strip * 16;

    Columns state[DEPTH][OWN_PARTS];
    EACH_CHANNEL state[i][p] = scan.source == NO_SLOT ? (Columns)0 : IN_MEMORY(scan.source);
    if (!committed && !scan.accepted) EACH_CHANNEL IN_MEMORY(scan.slot) = state[i][p];

    for (int start = -scan.accepted; start < scan.rows; start += CHUNK) {
        int count = min(scan.rows - start, CHUNK);
        SHARED_LOOP(at, count * (KEY_WIDTH / 4)) {
            int r = at / (KEY_WIDTH / 4), quad = at % (KEY_WIDTH / 4);
            Given given = GIVEN_AT(start + r);
            query[r][quad] = ((global const float4 *)given.query)[quad];
            key[r][quad] = ((global const float4 *)given.key)[quad];
            if (DECAYS_PER_CHANNEL) vstore4(vload4(quad, given.decay), quad, decay[r]);
        }
        SHARED_LOOP(at, count * ACROSS) {
            global const float *own = GIVEN_AT(start + at / ACROSS).value + strip * 16;
            value[at / ACROSS][at % ACROSS] = ((global const Columns *)own)[at % ACROSS];
        }
        // The lengths scale the sums, which is less work than scaling the vectors.
        SHARED_LOOP(r, count) {
            Given given = GIVEN_AT(start + r);
            query_factor[r] = inverse_length((global const float16 *)given.query) * scale;
            key_factor[r] = inverse_length((global const float16 *)given.key);
            beta[r] = SIGMOID(*given.beta);
            if (!DECAYS_PER_CHANNEL) decay[r][0] = *given.decay;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        for (int r = 0; r < count; r++) {
            local const float *q = (local float *)query[r], *k = (local float *)key[r];
            Columns sums[OWN_PARTS];
            UNROLL for (int p = 0; p < OWN_PARTS; p++) sums[p] = 0;
            EACH_CHANNEL {
                state[i][p] *= decay[r][CHANNEL % DECAYS];
                sums[p] = MAD((Columns)k[CHANNEL], state[i][p], sums[p]);
            }
            UNROLL for (int p = 0; p < OWN_PARTS; p++) recalled[item + p] = sums[p], sums[p] = 0;
            barrier(CLK_LOCAL_MEM_FENCE);

            Columns error = value[r][column] - add_parts(recalled + column) * key_factor[r];
            Columns delta = error * (beta[r] * key_factor[r]);
            EACH_CHANNEL {
                state[i][p] = MAD((Columns)k[CHANNEL], delta, state[i][p]);
                sums[p] = MAD((Columns)q[CHANNEL], state[i][p], sums[p]);
            }
            UNROLL for (int p = 0; p < OWN_PARTS; p++)
                results[item + p] = sums[p] * query_factor[r];
            barrier(CLK_LOCAL_MEM_FENCE);

            int n = start + r, snapshot = n < 0 ? NO_SLOT : row_of(step, scan.row + n).snapshot;
            if (n >= 0 && part == 0)
                ((global Columns *)(out + n * values_width))[column] = add_parts(results + column);
            if (n == committed - 1) EACH_CHANNEL IN_MEMORY(scan.slot) = state[i][p];
            if (snapshot != NO_SLOT) EACH_CHANNEL IN_MEMORY(snapshot) = state[i][p];
        }
    }
}

// A work item for each segment, head and float of a draft row. It is a launch of its own, since
// all of a head's work-groups must first have read the drafts that these replace.
kernel void keep_drafts(global const int *step, STATE, INPUTS) {
    int head = get_global_id(0) / draft_floats, i = get_global_id(0) % draft_floats;
    if (head >= heads) return;
    Scan scan = scan_of(step, get_global_id(1));
    for (int n = 0; n < scan.drafts; n++) {
        Given given = GIVEN_AT(scan.rows - scan.drafts + n);
        DRAFT_AT(scan.slot, n, head)[i] = i < KEPT_VALUE ? given.key[i]
            : i < KEPT_BETA ? given.value[i - KEPT_VALUE]
            : i < KEPT_DECAY ? *given.beta
            : given.decay[(i - KEPT_DECAY) % DECAYS];
    }
}
