// The ops that treat each row by itself. Widths are in vectors of 16, or in blocks of 32.

kernel void clear(global float16 *out, int width) {
    int i = get_global_id(0), row = get_global_id(1);
    if (i < width) out[row * width + i] = 0;
}

kernel void copy(
    global const int *step, int keeps_outputs, int spreads_outputs, global const float16 *x,
    int x_width, int first, int first_out, int columns, global float16 *out, int width
) {
    int i = get_global_id(0), row = get_global_id(1);
    int source = keeps_outputs ? row_of(step, row).source : row;
    int target = spreads_outputs ? row_of(step, row).source : row;
    if (i < columns) out[target * width + first_out + i] = x[source * x_width + first + i];
}

kernel void add(global const float16 *branch, float scale, global float16 *out, int width) {
    int i = get_global_id(0), at = get_global_id(1) * width + i;
    if (i < width) out[at] = MAD(branch[at], (float16)scale, out[at]);
}

kernel void scale(global const float *weight, global float16 *x, int width) {
    int i = get_global_id(0);
    if (i < width) x[get_global_id(1) * width + i] *= weight[0];
}

kernel void soft_cap(float cap, global float16 *x, int width) {
    int i = get_global_id(0), at = get_global_id(1) * width + i;
    if (i < width) x[at] = cap * tanh(x[at] / cap);
}

kernel void add_bias(global const float16 *bias, global float16 *x, int width) {
    int i = get_global_id(0), row = get_global_id(1);
    if (i < width) x[row * width + i] += bias[i];
}

kernel void quantize_blocks(global const float8 *x, global Quantized *out, int blocks) {
    Span span = own_span(blocks);
    quantize(x + 4 * span.start, out + span.start, span.blocks);
}

// The next three kernels also quantise their results, for the matmuls that follow.

// x = activation(x) * up. Each activation is x * sigmoid(something). Clamping keeps a NaN.
kernel void activate(
    global const float4 *ups, int is_gelu, int is_oai, float limit,
    global float4 *x, global Quantized *quantized, int blocks
) {
    Span span = own_span(blocks);
    x += 8 * span.start, ups += 8 * span.start;
    SHARED_LOOP(i, 8 * span.blocks) {
        float4 gate = select(x[i], (float4)limit, x[i] > limit);
        float4 up = select(ups[i], copysign((float4)limit, ups[i]), fabs(ups[i]) > limit);
        float4 inner = is_gelu ? gate * (gate * gate * GELU_CUBIC + GELU_LINEAR) : gate;
        if (is_oai) inner *= SWIGLU_ALPHA, up += 1.0f;
        x[i] = gate / (1.0f + exp(fmin(-inner, 80.0f))) * up;
    }
    quantize((global float8 *)x, quantized + span.start, span.blocks);
}

// A work-group for each row.
kernel void add_norm(
    global float8 *residual, global const float8 *branch, float branch_scale,
    global const float8 *weight, float epsilon, float gain,
    global float8 *out, global Quantized *quantized, int blocks, local float *squares
) {
    local float16 sums[2];
    int start = get_group_id(1) * blocks, octets = 4 * blocks;
    residual += 4 * start, out += 4 * start;
    SHARED_LOOP(i, octets) {
        float8 x = residual[i], own_weight = weight[i];
        if (branch) residual[i] = x = MAD(branch[4 * start + i], (float8)branch_scale, x);
        squares[i] = sum8(x * x);
        out[i] = x * own_weight;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(n, 32) {
        float sum = 0;
        for (int i = n; i < octets; i += 32) sum += squares[i];
        ((local float *)sums)[n] = sum;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    float factor = gain / sqrt(sum16(sums[0] + sums[1]) / (blocks * BLOCK) + epsilon);
    SHARED_LOOP(i, octets) out[i] *= factor;
    quantize(out, quantized + start, blocks);
}

// A work-group for each row and head.
kernel void gated_norm(
    global const float8 *gate, global const float8 *weight, int size, float epsilon,
    global float8 *x, global Quantized *quantized, int blocks
) {
    int start = (get_group_id(1) * get_num_groups(0) + get_group_id(0)) * blocks;
    x += 4 * start;
    float8 squares = 0;
    for (int i = 0; i < 4 * blocks; i++) squares = MAD(x[i], x[i], squares);
    float factor = 1.0f / sqrt(sum8(squares) / size + epsilon);
    barrier(CLK_GLOBAL_MEM_FENCE);
    SHARED_LOOP(i, 4 * blocks) {
        float8 silu = 1.0f;
        if (gate) silu = gate[4 * start + i] * SIGMOID(gate[4 * start + i]);
        x[i] *= factor * weight[i] * silu;
    }
    quantize(x, quantized + start, blocks);
}

kernel void sigmoid_gate(
    global const float16 *gate, int gate_width, int is_per_row, global float16 *x, int width
) {
    int i = get_global_id(0), row = get_global_id(1);
    if (i >= width) return;
    float16 own = is_per_row ? (float16)gate[row * gate_width].s0 : gate[row * gate_width + i];
    x[row * width + i] *= SIGMOID(own);
}

kernel void decay(
    global const float16 *bias, global const float16 *rate, float least,
    global float16 *x, int width
) {
    int i = get_global_id(0), at = get_global_id(1) * width + i;
    if (i >= width) return;
    float16 biased = x[at] + bias[i];
    float16 factor = exp(rate[i] * (fmax(biased, 0.0f) + log1p(exp(-fabs(biased)))));
    x[at] = select(factor, (float16)0, factor < least);
}

// A work item for each row and run.
kernel void sum_squares(
    global const float16 *x, int x_width, int first_run, int runs, int run_width,
    global float *out, int out_columns, int first_column
) {
    int run = get_global_id(0), row = get_global_id(1);
    if (run >= runs) return;
    x += row * x_width + (first_run + run) * run_width;
    float16 sums = 0;
    for (int i = 0; i < run_width; i++) sums = MAD(x[i], x[i], sums);
    out[row * out_columns + first_column + run] = sum16(sums);
}

kernel void sharded_norm(
    global const float16 *weight, global const float *squares, int squares_columns,
    int first_column, int columns, int size, float epsilon, global float16 *x, int width
) {
    int i = get_global_id(0), row = get_global_id(1);
    if (i >= width) return;
    float total = 0;
    for (int n = 0; n < columns; n++) total += squares[row * squares_columns + first_column + n];
    x[row * width + i] = x[row * width + i] * (1.0f / sqrt(total / size + epsilon)) * weight[i];
}

// A work item for each row and four columns of `out`. The other widths are of a head.
kernel void concat_heads(
    global const float4 *first, int first_width, global const float4 *second, int second_width,
    global float4 *out, int width
) {
    int i = get_global_id(0), at = get_global_id(1) * width + i;
    if (i >= width) return;
    int head = at / (first_width + second_width), column = at % (first_width + second_width);
    if (column < first_width) out[at] = first[head * first_width + column];
    else out[at] = second[head * second_width + column - first_width];
}
