// Recurrent state, and the segments that carry it. See `StateSlots` in kernels/backend.py.

// A buffer holds `heads` of an op's state from `first_head` on, as [slot, head, floats].
// `kept` is what sequences keep of their draft rows, as [slot, draft row, head, draft_floats].
#define STATE global float *states, global float *kept, int first_head, int heads, \
    int floats, int draft_floats
#define STATE_AT(slot, head) (states + ((size_t)(slot) * heads + (head)) * floats)
#define DRAFT_AT(slot, n, head) \
    (kept + (((size_t)(slot) * MAX_DRAFT + (n)) * heads + (head)) * draft_floats)

typedef struct { int row, rows, drafts, slot, source, accepted; } Scan;  // of kernels/step_rows.py

INLINE Scan scan_of(global const int *step, int n) {
    return ((global const Scan *)(step + step[2]))[n];
}
