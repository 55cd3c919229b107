// MoE kernels.

#define IDS global const float *ids, int ids_width, int active, int first_held, int held
#define HELD_EXPERT(slot) (expert_of(ids, ids_width, active, slot) - first_held)
#define IS_HELD(expert) (0 <= (expert) && (expert) < held)

// A work-group for each row. It picks the best experts, the first of equals winning, and gives
// their softmax. If a score is not finite, the weights are NaN.
kernel void route(
    global const float *scores, int width, int experts, int active, int renormalize,
    global float *ids, global float *weights, int out_width, local float *given, local float *sorted
) {
    int row = get_group_id(1);
    SHARED_LOOP(expert, experts) {
        float score = scores[row * width + expert];
        given[expert] = isfinite(score) ? score : INFINITY;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(expert, experts) {
        int place = count_ahead(given, experts, expert);
        sorted[place] = given[expert];
        if (place < active) ids[row * out_width + place] = expert;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    int terms = renormalize ? active : experts;
    local float *shares = given;
    SHARED_LOOP(n, terms) shares[n] = exp(sorted[n] - sorted[0]);
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(n, active) {
        float total = 0;
        for (int term = 0; term < terms; term++) total += shares[term];
        weights[row * out_width + n] = shares[n] / total;
    }
}

// One work-group. It sorts the slots of the `held` experts into `order`, and cuts that into
// row groups of (expert, start, count) for the matmuls. The first entry says how many there are.
// The order within an expert is left to chance, since it changes no result.
kernel void sort_by_expert(
    global const int *step, int kind, IDS, int size,
    global int4 *row_groups, global int *order, local int *counts, local int *starts
) {
    int slots = step[kind] * active;
    SHARED_LOOP(expert, held) counts[expert] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(slot, slots) {
        int expert = HELD_EXPERT(slot);
        if (IS_HELD(expert)) atomic_inc(counts + expert);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(expert, held) {
        int start = 0, group = 0, count = counts[expert];
        for (int n = 0; n < expert; n++) start += counts[n], group += (counts[n] + size - 1) / size;
        for (int done = 0; done < count; done += size)
            row_groups[++group] = (int4)(expert, start + done, min(count - done, size), 0);
        if (expert == held - 1) row_groups[0] = (int4)group;
        starts[expert] = start;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(slot, slots) {
        int expert = HELD_EXPERT(slot);
        if (IS_HELD(expert)) order[atomic_inc(starts + expert)] = slot;
    }
}

// A work item for each row and four columns.
kernel void weighted_sum(
    global const float4 *results, IDS, global const float *weights, int weights_width,
    global float4 *out, int width
) {
    int i = get_global_id(0), row = get_global_id(1);
    if (i >= width) return;
    float4 total = 0;
    for (int n = 0, slot = row * active; n < active; n++, slot++) {
        int expert = ids[row * ids_width + n] - first_held;
        float4 weight = weights[row * weights_width + n];
        float4 sum = MAD(weight, results[slot * width + i], total);
        total = IS_HELD(expert) ? sum : total;
    }
    out[row * width + i] = total;
}
