// Picking the few logits that a sampler could choose, so that no more need reach the host.

typedef struct {
    int first_id, stop_id, count;
    float temperature;
    uint salts[3];
} Sieve;

// The twin of `gumbel_noise` in kernels/noise.py.
INLINE float gumbel_noise(Sieve sieve, uint bits) {
    bits = (bits + sieve.salts[0]) * 0x9E3779B1u, bits ^= bits >> 16;
    bits = (bits + sieve.salts[1]) * 0x85EBCA6Bu, bits ^= bits >> 13;
    bits = (bits + sieve.salts[2]) * 0xC2B2AE35u, bits ^= bits >> 16;
    return -log(-log(((bits >> 9) + 0.5f) * 0x1p-23f));
}

INLINE float draw(Sieve sieve, global const float *logits, int column) {
    float value = isnan(logits[column]) ? INFINITY : logits[column];
    if (sieve.temperature == 0) return value;
    return value + sieve.temperature * gumbel_noise(sieve, sieve.first_id + column);
}

// A work-group for each row. It gives their number, then up to MAX_PICKED of (column, logit).
// The bar is the count-th best among the bests of BINS bins, which the best `count` all clear.
kernel void sieve(global const int *step, global const float *logits, int width, global int2 *out) {
    local float bests[BINS], bar;
    local int picked;
    int row = get_group_id(1);
    Sieve sieve = *(global const Sieve *)(step + row_of(step, row).sieve);
    int columns = clamp(sieve.stop_id - sieve.first_id, 0, width);
    logits += (size_t)row * width;
    out += row * (1 + MAX_PICKED);

    SHARED_LOOP(bin, BINS) {
        float best = -INFINITY;
        for (int i = bin; i < columns; i += BINS) best = fmax(best, draw(sieve, logits, i));
        bests[bin] = best;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(bin, BINS) {
        int ahead = 0;
        for (int n = 0; n < BINS; n++)
            ahead += bests[n] > bests[bin] || (bests[n] == bests[bin] && n < bin);
        // The host's logarithm may differ a little, and its draw is the one that counts.
        float margin = isinf(bests[bin]) ? 0 : 1e-5f * (10 * sieve.temperature + fabs(bests[bin]));
        if (ahead == sieve.count - 1) bar = bests[bin] - margin, picked = 0;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(bin, BINS) {
        for (int i = bin; i < columns && bests[bin] >= bar; i += BINS) {
            if (draw(sieve, logits, i) < bar) continue;
            int n = atomic_inc(&picked);
            if (n < MAX_PICKED) out[1 + n] = (int2)(i, as_int(logits[i]));
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0) == 0) out[0] = (int2)picked;
}
