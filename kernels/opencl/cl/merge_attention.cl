// Merges the results of attention over each rank's pages of a split cache. A row of `x` is
// [rank, head, result and log-sum-exp].

kernel void merge_attention(
    global const float4 *x, int ranks, int head_quads, int lse_quads, global const float *sinks,
    global float4 *out, int quads
) {
    int i = get_global_id(0), r = get_global_id(1);
    if (i >= quads) return;
    int step = head_quads + lse_quads, heads = quads / head_quads;
    global const float4 *parts = x + ((size_t)r * ranks * heads + i / head_quads) * step;
    float sink = sinks ? sinks[i / head_quads] : -FLT_MAX, peak = sink;
    float4 sums = 0;
    for (int n = 0; n < ranks; n++) peak = fmax(peak, parts[n * heads * step + head_quads].x);
    float total = sinks ? exp(sink - peak) : 0;
    for (int n = 0; n < ranks; n++) {
        global const float4 *part = parts + n * heads * step;
        float weight = exp(part[head_quads].x - peak);
        total += weight;
        sums = MAD(part[i % head_quads], (float4)weight, sums);
    }
    out[r * quads + i] = sums / total;
}
