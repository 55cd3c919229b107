// The ops that treat each row by itself. Widths are in vectors of 16, or in blocks of 32.

kernel void clear(global float16 *out, int width) {
    int i = get_global_id(0), row = get_global_id(1);
    if (i < width) out[row * width + i] = 0;
}

kernel void copy(
    global const int *step, int keeps_outputs, global const float16 *x, int x_width, int first,
    int first_out, int columns, global float16 *out, int width
) {
    int i = get_global_id(0), row = get_global_id(1);
    int source = keeps_outputs ? row_of(step, row).source : row;
    if (i < columns) out[row * width + first_out + i] = x[source * x_width + first + i];
}

kernel void add(global const float16 *branch, float scale, global float16 *out, int width) {
    int i = get_global_id(0), at = get_global_id(1) * width + i;
    if (i < width) out[at] = MAD(branch[at], (float16)scale, out[at]);
}

kernel void quantize_blocks(global const float16 *x, global Quantized *out, int blocks) {
    int i = get_global_id(0), at = get_global_id(1) * blocks + i;
    if (i < blocks) quantize_block(x[2 * at], x[2 * at + 1], out + at);
}

// A work-group for each row. It also quantises its result, for the matmuls that follow.
kernel void add_norm(
    global float16 *residual, global const float16 *branch, float branch_scale,
    global const float16 *weight, float epsilon, float gain,
    global float16 *out, global Quantized *quantized, int blocks, local float *squares
) {
    int start = get_group_id(1) * blocks;
    SHARED_LOOP(i, blocks) {
        float16 sums = 0;
        for (int at = 2 * (start + i); at < 2 * (start + i + 1); at++) {
            if (branch) residual[at] = MAD(branch[at], (float16)branch_scale, residual[at]);
            sums = MAD(residual[at], residual[at], sums);
        }
        squares[i] = sum16(sums);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    float total = 0;
    for (int i = 0; i < blocks; i++) total += squares[i];
    float factor = gain / sqrt(total / (blocks * BLOCK) + epsilon);
    SHARED_LOOP(i, blocks) {
        int at = 2 * (start + i);
        float16 low = out[at] = residual[at] * factor * weight[2 * i];
        float16 high = out[at + 1] = residual[at + 1] * factor * weight[2 * i + 1];
        quantize_block(low, high, quantized + start + i);
    }
}

// A work-group for each row, whose heads are `head_blocks` wide. It too quantises its result.
kernel void gated_norm(
    global const float16 *gate, global const float16 *weight, int head_blocks, int size,
    float epsilon, global float16 *x, global Quantized *quantized, int blocks, local float *squares
) {
    int start = get_group_id(1) * blocks;
    SHARED_LOOP(i, blocks) {
        float16 low = x[2 * (start + i)], high = x[2 * (start + i) + 1];
        squares[i] = sum16(MAD(high, high, low * low));
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP(i, blocks) {
        int at = 2 * (start + i), place = i % head_blocks;
        float total = 0;
        for (int n = 0; n < head_blocks; n++) total += squares[i - place + n];
        float factor = 1.0f / sqrt(total / size + epsilon);
        for (int n = 0; n < 2; n++)
            x[at + n] *= factor * weight[2 * place + n] * (gate[at + n] * SIGMOID(gate[at + n]));
        quantize_block(x[at], x[at + 1], quantized + start + i);
    }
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
