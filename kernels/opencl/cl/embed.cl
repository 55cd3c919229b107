// A work item for each row and each quad of its token. Built with one lane.
kernel void embed(
    global const int *step, MATRIX_ARGS(0),
    int first_token, int tokens, float scale, global float *out
) {
    MatrixBuffer table = MATRIX(0);
    int first = 4 * get_global_id(0), row = get_global_id(1), width = table.tiles * BLOCK;
    int token = row_of(step, row).token - first_token;
    bool is_held = 0 <= token && token < tokens;
    if (first >= width || (is_held && !holds(table, token / 16))) return;
    Strip strip = strip_at(table, token / 16, token % 16);
    float quad[4] = {0};
    for (int n = 0; is_held && n < 4; n++)
        quad[n] = tile_column(strip, first / BLOCK, first % BLOCK + n) * scale;
    vstore4(vload4(0, quad), 0, out + row * width + first);
}
