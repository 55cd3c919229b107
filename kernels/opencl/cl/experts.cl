// MoE kernels.

#define IDS global const float *ids, int ids_width, int active, int first_held, int held
#define HELD_EXPERT(slot) (expert_of(ids, ids_width, active, slot) - first_held)
#define IS_HELD(expert) (0 <= (expert) && (expert) < held)

// As `count_ahead`, but it stops soon after `limit`, which for most values is at once.
INLINE int count_ahead_until(local const float *values, int count, int own, int limit) {
    int ahead = 0;
    for (int first = 0; first < count && ahead < limit; first += 16)
        for (int n = first; n < min(first + 16, count); n++) ahead += IS_AHEAD(values, n, own);
    return ahead;
}

INLINE float sum_of_best_two(local const float *keys, int count) {
    float best = -INFINITY, second = -INFINITY;
    for (int n = 0; n < count; n++)
        second = fmax(second, fmin(best, keys[n])), best = fmax(best, keys[n]);
    return best + second;
}

// A work-group for each row. See `ops.Route`. What is not finite gets the best key, and a NaN.
kernel void route(
    global const float *scores, int width, int experts, int active, int renormalize, int is_sigmoid,
    int groups, int active_groups, float scale, float min_total, global const float *bias,
    global const float *selection_bias, global const float *expert_scales,
    global float *ids, global float *weights, int out_width,
    local float *values, local float *keys, local float *totals, local int *chosen
) {
    int row = get_group_id(1), size = experts / groups;
    SHARED_LOOP(expert, experts) {
        float logit = scores[row * width + expert] + (bias ? bias[expert] : 0);
        float value = is_sigmoid ? 1 / (1 + exp(-logit)) : logit;
        float key = value + (selection_bias ? selection_bias[expert] : 0);
        bool is_finite = isfinite(logit) && isfinite(key);
        values[expert] = is_finite ? value : NAN, keys[expert] = is_finite ? key : INFINITY;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    int ranked = active_groups < groups ? groups : 0;
    SHARED_LOOP(group, ranked) totals[group] = sum_of_best_two(keys + group * size, size);
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(group, ranked) {
        int dropped = count_ahead(totals, groups, group) < active_groups ? 0 : size;
        for (int n = 0; n < dropped; n++) keys[group * size + n] = -INFINITY;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(expert, experts) {
        int place = count_ahead_until(keys, experts, expert, active);
        if (place < active) chosen[place] = expert;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    local float *terms = keys;
    SHARED_LOOP(expert, experts) {
        float value = values[expert], best = values[chosen[0]];
        terms[expert] = is_sigmoid && !isnan(best) ? value : exp(value - best);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(n, active) {
        int expert = chosen[n], count = renormalize ? active : is_sigmoid ? 0 : experts;
        float total = count ? min_total : 1, own_scale = expert_scales ? expert_scales[expert] : 1;
        for (int k = 0; k < count; k++) total += terms[renormalize ? chosen[k] : k];
        ids[row * out_width + n] = expert;
        weights[row * out_width + n] = terms[expert] / total * (scale * own_scale);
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

// A work item for each slot and four columns.
kernel void add_gated_biases(
    global const float *ids, int ids_width, int active,
    global const float4 *gate_bias, global const float4 *up_bias, int bias_width, int first_column,
    global float4 *gates, global float4 *ups, int width
) {
    int i = get_global_id(0), slot = get_global_id(1);
    if (i >= width) return;
    int at = expert_of(ids, ids_width, active, slot) * bias_width + first_column + i;
    gates[slot * width + i] += gate_bias[at], ups[slot * width + i] += up_bias[at];
}

// A work item for each row and four columns.
kernel void add_expert_biases(
    global const float *ids, global const float *weights, int ids_width, int active,
    global const float4 *bias, global float4 *x, int width
) {
    int i = get_global_id(0), row = get_global_id(1);
    if (i >= width) return;
    float4 total = x[row * width + i];
    for (int n = row * ids_width; n < row * ids_width + active; n++)
        total = MAD((float4)weights[n], bias[(int)ids[n] * width + i], total);
    x[row * width + i] = total;
}
