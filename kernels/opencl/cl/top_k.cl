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

// A row's columns are dealt in turn to BINS bins. The threshold is the k-th largest of the bins'
// maximums, so that the row's top k all reach it. The first and the last kernel have SHARES work
// items for each row and bin.

#define FILTER global const int *step, global const float *logits, int width, \
    global float *maximums, global float *thresholds, global int2 *candidates
#define COLUMNS min(filter.stop_id - filter.first_id, width)
#define OWN_COLUMNS(i) for (int i = get_global_id(0); i < COLUMNS; i += SHARES * BINS)

INLINE TopKFilter filter_of(global const int *step, int row) {
    return *(global const TopKFilter *)(step + row_of(step, row).filter);
}

kernel void find_maximums(FILTER) {
    size_t row = get_global_id(1);
    TopKFilter filter = filter_of(step, row);
    float best = -INFINITY;
    OWN_COLUMNS(i) best = fmax(best, score(filter, logits + row * width, i));
    maximums[row * SHARES * BINS + get_global_id(0)] = best;
}

// A work-group for each row.
kernel void find_threshold(FILTER) {
    local float bests[BINS];
    int row = get_group_id(1);
    TopKFilter filter = filter_of(step, row);
    SHARED_LOOP(bin, BINS) {
        float best = -INFINITY;
        UNROLL for (int n = 0; n < SHARES; n++)
            best = fmax(best, maximums[(row * SHARES + n) * BINS + bin]);
        bests[bin] = best;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(bin, BINS) {
        if (count_ahead(bests, BINS, bin) != filter.k - 1) continue;
        // The host's logarithm may differ a little, and its score is the one that counts.
        float margin = isinf(bests[bin]) ? 0 : 1e-5f * (10 * filter.temperature + fabs(bests[bin]));
        thresholds[row] = bests[bin] - margin;
        candidates[row * (1 + MAX_CANDIDATES)] = 0;
    }
}

// A row gets the number of its candidates, then up to MAX_CANDIDATES of (column, logit).
kernel void find_candidates(FILTER) {
    size_t row = get_global_id(1);
    if (maximums[row * SHARES * BINS + get_global_id(0)] < thresholds[row]) return;
    TopKFilter filter = filter_of(step, row);
    logits += row * width, candidates += row * (1 + MAX_CANDIDATES);
    OWN_COLUMNS(i) {
        if (score(filter, logits, i) < thresholds[row]) continue;
        int n = atomic_inc((global int *)candidates);
        if (n < MAX_CANDIDATES) candidates[1 + n] = (int2)(i, as_int(logits[i]));
    }
}
