// MoE kernels. A slot is one of a row's `active` experts.

// A work item for each row. It picks the best experts, the first of equals winning, and gives
// their softmax. It overwrites `scores`.
kernel void route(
    global float *scores, int width, int experts, int active, int renormalize,
    global float *ids, global float *weights, int out_width
) {
    int row = get_global_id(1);
    if (get_global_id(0)) return;
    scores += row * width, ids += row * out_width, weights += row * out_width;
    bool is_finite = true;
    for (int expert = 0; expert < experts; expert++) is_finite &= isfinite(scores[expert]);
    if (!is_finite) {  // any distinct experts will do, since their weights are NaN
        for (int n = 0; n < active; n++) ids[n] = n, weights[n] = NAN;
        return;
    }
    for (int n = 0; n < active; n++) {
        int best = 0;
        float top = scores[0];
        for (int expert = 1; expert < experts; expert++)
            if (scores[expert] > top) best = expert, top = scores[expert];
        ids[n] = best, weights[n] = top, scores[best] = -INFINITY;
    }
    float peak = weights[0], total = 0;
    for (int n = 0; n < active; n++) total += weights[n] = exp(weights[n] - peak);
    if (!renormalize)
        for (int expert = 0; expert < experts; expert++) total += exp(scores[expert] - peak);
    for (int n = 0; n < active; n++) weights[n] /= total;
}

// One work-group. It sorts the slots of the `held` experts into `order`, and cuts that into
// row groups of (expert, start, count) for the matmuls. The first entry says how many there are.
kernel void sort_by_expert(
    global const int *step, int kind, global const float *ids, int ids_width,
    int active, int first_held, int held, int size,
    global int *chosen, global int *order, global int4 *row_groups, local int *counts
) {
    int slots = step[kind] * active;
    SHARED_LOOP(slot, slots) chosen[slot] = ids[slot / active * ids_width + slot % active];
    barrier(CLK_GLOBAL_MEM_FENCE);
    SHARED_LOOP(expert, held) {
        int count = 0;
        for (int slot = 0; slot < slots; slot++) count += chosen[slot] == first_held + expert;
        counts[expert] = count;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(expert, held) {
        int start = 0, group = 0, count = counts[expert];
        for (int n = 0; n < expert; n++) start += counts[n], group += (counts[n] + size - 1) / size;
        for (int done = 0; done < count; done += size)
            row_groups[++group] = (int4)(expert, start + done, min(count - done, size), 0);
        if (expert == held - 1) row_groups[0] = (int4)group;
        for (int slot = 0; slot < slots; slot++)
            if (chosen[slot] == first_held + expert) order[start++] = slot;
    }
}

kernel void weighted_sum(
    global const float16 *results, global const int *chosen, global const float *weights,
    int weights_width, int active, int first_held, int held, global float16 *out, int width
) {
    int i = get_global_id(0), row = get_global_id(1);
    if (i >= width) return;
    float16 total = 0;
    for (int n = 0, slot = row * active; n < active; n++, slot++)
        if (first_held <= chosen[slot] && chosen[slot] < first_held + held)
            total = MAD((float16)weights[row * weights_width + n], results[slot * width + i], total);
    out[row * width + i] = total;
}
