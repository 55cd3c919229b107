// The top-k filter: it picks the logits that the sampler could choose, so that only those are
// copied to the host.

typedef struct {
    int first_id, stop_id, k;
    float temperature;
    uint salts[3];
} TopKFilter;

// The same function as `gumbel_noise` in kernels/noise.py.
INLINE float gumbel_noise(TopKFilter filter, uint bits) {
    bits = (bits + filter.salts[0]) * 0x9E3779B1u, bits ^= bits >> 16;
    bits = (bits + filter.salts[1]) * 0x85EBCA6Bu, bits ^= bits >> 13;
    bits = (bits + filter.salts[2]) * 0xC2B2AE35u, bits ^= bits >> 16;
    return -log(-log(((bits >> 9) + 0.5f) * 0x1p-23f));
}

INLINE float score(TopKFilter filter, global const float *logits, int column) {
    float value = isnan(logits[column]) ? INFINITY : logits[column];
    if (filter.temperature == 0) return value;
    return value + filter.temperature * gumbel_noise(filter, filter.first_id + column);
}

// A work-group for each row. It writes the number of candidates, then up to MAX_CANDIDATES of
// (column, logit). The threshold is the k-th largest of the maximums of BINS bins, so that the
// row's top k all reach it.
kernel void top_k_filter(
    global const int *step, global const float *logits, int width, global int2 *out
) {
    local float bests[BINS], threshold;
    local int candidates;
    int row = get_group_id(1);
    TopKFilter filter = *(global const TopKFilter *)(step + row_of(step, row).filter);
    int columns = clamp(filter.stop_id - filter.first_id, 0, width);
    logits += (size_t)row * width;
    out += row * (1 + MAX_CANDIDATES);

    SHARED_LOOP(bin, BINS) {
        float best = -INFINITY;
        for (int i = bin; i < columns; i += BINS) best = fmax(best, score(filter, logits, i));
        bests[bin] = best;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(bin, BINS) {
        int ahead = 0;
        for (int n = 0; n < BINS; n++)
            ahead += bests[n] > bests[bin] || (bests[n] == bests[bin] && n < bin);
        // The host's logarithm may differ a little, and its score is the one that counts.
        float margin = isinf(bests[bin]) ? 0 : 1e-5f * (10 * filter.temperature + fabs(bests[bin]));
        if (ahead == filter.k - 1) threshold = bests[bin] - margin, candidates = 0;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(bin, BINS) {
        for (int i = bin; i < columns && bests[bin] >= threshold; i += BINS) {
            if (score(filter, logits, i) < threshold) continue;
            int n = atomic_inc(&candidates);
            if (n < MAX_CANDIDATES) out[1 + n] = (int2)(i, as_int(logits[i]));
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0) == 0) out[0] = (int2)candidates;
}
