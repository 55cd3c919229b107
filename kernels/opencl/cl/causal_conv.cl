// The convolution over a sequence's last TAPS rows. A head's state is the TAPS - 1 before the next.

#define AHEAD 8  // rows that are read together, so that their latencies overlap

INLINE void push(float4 *past, float4 newest) {
    UNROLL for (int t = 0; t < TAPS - 1; t++) past[t] = t < TAPS - 2 ? past[t + 1] : newest;
}

INLINE void store_past(const float4 *past, global float *state, int quad, int quads) {
    UNROLL for (int t = 0; t < TAPS - 1; t++) ((global float4 *)state)[t * quads + quad] = past[t];
}

// A work item for each segment and four columns, which it takes through the segment's rows.
kernel void causal_conv(
    global const int *step, STATE, global const float4 *weight, global float4 *x, int width
) {
    int quads = draft_floats / 4;  // in a row of a head
    int head = get_global_id(0) / quads, quad = get_global_id(0) % quads;
    if (head >= heads) return;
    Scan scan = scan_of(step, get_global_id(1));
    int committed = scan.rows - scan.drafts;
    x += scan.row * width + (first_head + head) * quads + quad;

    float4 taps[TAPS], past[TAPS - 1];
    UNROLL for (int t = 0; t < TAPS; t++)
        taps[t] = weight[((first_head + head) * TAPS + t) * quads + quad];
    UNROLL for (int t = 0; t < TAPS - 1; t++) {
        past[t] = 0;
        if (scan.source != NO_SLOT)
            past[t] = ((global float4 *)STATE_AT(scan.source, head))[t * quads + quad];
    }
    for (int n = 0; n < scan.accepted; n++)
        push(past, ((global float4 *)DRAFT_AT(scan.slot, n, head))[quad]);
    if (!committed) store_past(past, STATE_AT(scan.slot, head), quad, quads);

    for (int start = 0; start < scan.rows; start += AHEAD) {
        float4 given[AHEAD];
        UNROLL for (int i = 0; i < AHEAD; i++) given[i] = x[min(start + i, scan.rows - 1) * width];
        UNROLL for (int i = 0; i < AHEAD; i++) {
            int n = start + i;
            if (n >= scan.rows) continue;
            float4 total = given[i] * taps[TAPS - 1];
            UNROLL for (int t = 0; t < TAPS - 1; t++) total = MAD(past[t], taps[t], total);
            x[n * width] = total * SIGMOID(total);
            push(past, given[i]);
            if (n >= committed)
                ((global float4 *)DRAFT_AT(scan.slot, n - committed, head))[quad] = given[i];
            if (n == committed - 1) store_past(past, STATE_AT(scan.slot, head), quad, quads);
            int snapshot = row_of(step, scan.row + n).snapshot;
            if (snapshot != NO_SLOT) store_past(past, STATE_AT(snapshot, head), quad, quads);
        }
    }
}
