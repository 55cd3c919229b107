// A work item for each row and each tile of its token. Built with one lane.
kernel void embed(
    global const int *step, MATRIX_BUFFER,
    int first_token, int tokens, float scale, global float *out
) {
    int tile = get_global_id(0), row = get_global_id(1);
    int token = row_of(step, row).token - first_token;
    bool is_held = 0 <= token && token < tokens;
    if (tile >= tiles || (is_held && (token / 16 < first || token / 16 >= last))) return;
    out += (row * tiles + tile) * BLOCK;
    for (int column = 0; column < BLOCK; column++)
        out[column] = is_held ? tile_column(STRIP(token / 16, token % 16), tile, column) * scale : 0;
}
