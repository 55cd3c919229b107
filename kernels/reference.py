"""The ops in plain NumPy, on one rank: slow, and the definition that backends are held to."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from spmd.kernels import ops
from spmd.kernels.backend import MAX_F16, PAGE, Segment, StateSlots, Weights
from spmd.kernels.formats import BLOCK, Floats, IntegerFormat, Matrix
from spmd.kernels.step_rows import pair_gains, query_scales


class Reference:
    def __init__(self, program: ops.Program, weights: Weights) -> None:
        self.program = program
        self.weights = weights
        self.buffers: dict[ops.Buffer, Floats] = {}
        self._slots: dict[ops.Cache, dict[int, Floats]] = defaultdict(dict)  # [head, key and value]
        # By slot: a recurrent state, and then what it would be after each draft row.
        self._states: dict[tuple[ops.State, int], list[Floats]] = {}

    def run(self, batch: Sequence[Segment]) -> Floats:
        self._batch = batch
        self._rows = [(s, s.start + i) for s in batch for i in range(len(s.tokens))]
        self._wanted = [at >= s.start + len(s.tokens) - s.outputs for s, at in self._rows]
        for op in self.program.ops:
            self._apply(op)
        return self.buffers[self.program.result]

    def _apply(self, op: ops.Op) -> None:
        buffers = self.buffers
        match op:
            case ops.Embed():
                table = self._matrix(op.table).decode()
                ids = np.array([s.tokens[at - s.start] for s, at in self._rows]) - op.first_token
                held = (ids >= 0) & (ids < len(table))
                buffers[op.out] = table[np.where(held, ids, 0)] * held[:, None] * op.scale
            case ops.Clear():
                rows = len(self._rows) if op.out.rows is ops.Rows.TOKENS else sum(self._wanted)
                buffers[op.out] = np.zeros((rows, op.out.width), np.float32)
            case ops.Add():
                buffers[op.out] = buffers[op.out] + buffers[op.branch] * op.branch_scale
            case ops.Scale():
                buffers[op.x] = buffers[op.x] * np.asarray(self.weights[op.weight])[0]
            case ops.SoftCap():
                buffers[op.x] = np.tanh(buffers[op.x] / np.float32(op.cap)) * np.float32(op.cap)
            case ops.AddNorm():
                if op.branch:
                    buffers[op.residual] = (
                        buffers[op.residual] + buffers[op.branch] * op.branch_scale
                    )
                buffers[op.out] = self._norm(buffers[op.residual], op.weight, op.epsilon) * op.gain
            case ops.Matmul():
                buffers[op.out] = self._multiply(buffers[op.x], op.weight)
            case ops.HeadMatmul():
                buffers[op.out] = self._head_matmul(op)
            case ops.ConcatHeads():
                parts = (buffers[x].reshape(-1, x.width // op.heads) for x in (op.first, op.second))
                buffers[op.out] = np.hstack(list(parts)).reshape(-1, op.out.width)
            case ops.GatedMatmul():
                buffers[op.out] = self._gated(op)
            case ops.SumSquares():
                runs = buffers[op.x].reshape(len(buffers[op.x]), -1, op.width)[:, op.runs]
                buffers[op.out] = out = buffers[op.out].copy()
                out[:, op.first_column :][:, : len(op.runs)] = np.square(runs).sum(-1)
            case ops.ShardedNorm():
                mean = buffers[op.squares][:, op.columns].sum(-1, keepdims=True) / op.size
                weight = np.asarray(self.weights[op.weight])
                buffers[op.x] = buffers[op.x] / np.sqrt(mean + op.epsilon) * weight
            case ops.Route():
                buffers[op.ids], buffers[op.weights] = self._route(op)
            case ops.ExpertGatedMatmul():  # every expert is run on every row
                inner = self._gated(op)
                buffers[op.out] = inner.reshape(len(inner), -1, op.experts.count, op.interleave)
            case ops.ExpertMatmul():
                buffers[op.out] = self._expert_matmul(op)
            case ops.AddBias():
                buffers[op.x] = buffers[op.x] + np.asarray(self.weights[op.bias])
            case ops.AddExpertBiases():
                ids, shares = (buffers[each][:, : op.active] for each in (op.ids, op.weights))
                biases = np.asarray(self.weights[op.bias]).reshape(op.experts, -1)[ids.astype(int)]
                buffers[op.x] = buffers[op.x] + np.einsum("rk,rkc->rc", shares, biases)
            case ops.RopeStore():
                self._rope_store(op)
            case ops.Attend():
                buffers[op.out] = np.stack([self._attend(op, n) for n in range(len(self._rows))])
            case ops.MergeAttention():
                buffers[op.out] = self._merge_attention(op)
            case ops.SigmoidGate():
                gate = buffers[op.gate][:, :1] if op.is_per_row else buffers[op.gate]
                buffers[op.x] = buffers[op.x] * _sigmoid(gate)
            case ops.ActivateAndMul():
                buffers[op.x] = _activate_and_mul(buffers[op.x], buffers[op.up], op.activation)
            case ops.GatedNorm():
                heads = buffers[op.x].reshape(-1, op.head_width)
                normed = self._norm(heads, op.weight, op.epsilon, op.size).reshape(-1, op.x.width)
                buffers[op.x] = (
                    _activate_and_mul(buffers[op.gate], normed, "silu") if op.gate else normed
                )
            case ops.CausalConv():
                buffers[op.x] = self._causal_conv(op)
            case ops.Decay():
                bias, rate = (np.asarray(self.weights[name]) for name in (op.bias, op.rate))
                buffers[op.x] = np.exp(rate * np.logaddexp(0, buffers[op.x] + bias))
            case ops.DeltaRule():
                buffers[op.out] = self._delta_rule(op)
            case ops.Copy():
                x = self._rows_of(op.x, op.out.rows)
                out = np.zeros((len(x), op.out.width), np.float32)
                if op.first_out_column:
                    out[:] = buffers[op.out]
                copied = x[:, op.first_column :][:, : op.columns]
                out[:, op.first_out_column :][:, : op.columns], buffers[op.out] = copied, out
            case _:
                raise ValueError(f"the reference runs on one rank, so it has no {op}")

    def _rows_of(self, buffer: ops.Buffer, rows: ops.Rows) -> Floats:
        x = self.buffers[buffer]
        if buffer.rows is rows:
            return x
        if rows is ops.Rows.OUTPUTS:
            return x[self._wanted]
        spread = np.zeros((len(self._rows), x.shape[1]), np.float32)
        spread[self._wanted] = x
        return spread

    def _matrix(self, name: str) -> Matrix:
        matrix = self.weights[name]
        assert isinstance(matrix, Matrix)
        return matrix

    def _norm(
        self, x: Floats, weight: str | None, epsilon: float, size: int | None = None
    ) -> Floats:
        mean = np.sum(x * x, -1, keepdims=True) / (size or x.shape[-1])
        factors = np.asarray(self.weights[weight]) if weight else 1
        normed: Floats = x / np.sqrt(mean + epsilon) * factors
        return normed

    def _multiply(self, x: Floats, name: str) -> Floats:
        matrix = self._matrix(name)
        if isinstance(matrix.format, IntegerFormat):
            x = quantize_activations(x)
        return x @ matrix.decode().T

    def _head_matmul(self, op: ops.HeadMatmul) -> Floats:
        heads = enumerate(np.hsplit(self.buffers[op.x], op.heads))
        return np.hstack([np.hsplit(self._multiply(x, op.weight), op.heads)[n] for n, x in heads])

    def _gated(self, op: ops.GatedMatmul | ops.ExpertGatedMatmul) -> Floats:
        gates, ups = (self._multiply(self.buffers[op.x], each) for each in (op.gate, op.up))
        if isinstance(op, ops.ExpertGatedMatmul) and op.biases:
            gates += self._interleaved_bias(op, op.biases, op.biases.gate)
            ups += self._interleaved_bias(op, op.biases, op.biases.up)
        return _activate_and_mul(
            np.minimum(gates, op.limit), ups.clip(-op.limit, op.limit), op.activation
        )

    def _interleaved_bias(
        self, op: ops.ExpertGatedMatmul, biases: ops.GatedBiases, name: str
    ) -> Floats:
        whole = np.asarray(self.weights[name]).reshape(op.experts.count, biases.width)
        own = whole[:, biases.first_column :][:, : op.out.width]
        return own.reshape(len(own), -1, op.interleave).swapaxes(0, 1).ravel()

    def _route(self, op: ops.Route) -> tuple[Floats, Floats]:
        def vector(name: str | None, default: float) -> Floats:
            given = np.asarray(self.weights[name]) if name else np.full(op.experts, default)
            return given[: op.experts].astype(np.float32)

        keys = scores = self.buffers[op.scores][:, : op.experts] + vector(op.bias, 0)
        if op.scoring == "sigmoid":
            shares = _sigmoid(scores)
            keys = shares + vector(op.selection_bias, 0)
        else:
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            shares /= shares.sum(-1, keepdims=True)
        grouped = keys.reshape(len(keys), op.groups, op.experts // op.groups)
        places = np.argsort(-np.sort(grouped)[..., -2:].sum(-1), kind="stable").argsort()
        keys = np.where(places[..., None] < op.active_groups, grouped, -np.inf).reshape(keys.shape)
        chosen = np.argsort(-keys, kind="stable")[:, : op.active]
        own = np.take_along_axis(shares, chosen, axis=1)
        if op.renormalize:
            own /= own.sum(-1, keepdims=True) + ops.MIN_TOTAL
        own *= op.scale * vector(op.expert_scales, 1)[chosen]
        ids, weights = np.zeros((2, len(scores), op.ids.width), np.float32)
        ids[:, : op.active] = chosen
        weights[:, : op.active] = np.where(np.isfinite(scores).all(-1, keepdims=True), own, np.nan)
        return ids, weights

    def _expert_matmul(self, op: ops.ExpertMatmul) -> Floats:
        experts = op.experts
        ids, weights = (
            self.buffers[each][:, : experts.active] for each in (experts.ids, op.weights)
        )
        out = np.zeros((len(ids), op.out.width), np.float32)
        for expert in experts.held:
            inner = self.buffers[op.x][:, :, expert].reshape(len(out), -1)
            results = np.split(self._multiply(inner, op.weight), experts.count, axis=1)
            out += np.sum(weights * (ids == expert), -1, keepdims=True) * results[expert]
        return out

    def _rope_store(self, op: ops.RopeStore) -> None:
        positions = np.array([[at] for _, at in self._rows])
        angles = (positions * op.rope.frequencies)[:, None]
        gains, norm = pair_gains(op.rope), op.head_norm
        cos, sin = np.cos(angles) * gains, np.sin(angles) * gains

        def rotate(x: Floats, norm_weight: str | None) -> Floats:
            heads = x.reshape(len(x), -1, op.cache.head_width)
            if norm:
                heads = self._norm(heads, norm_weight, norm.epsilon, norm.size)
            a, b = np.split(heads, 2, axis=-1)
            rotated = np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
            return rotated.reshape(x.shape).astype(np.float32)

        inputs = [self.buffers[each] for each in (op.queries, op.keys, op.values) if each]
        for n, bias in enumerate(op.biases or ()):
            inputs[n] = inputs[n] + np.asarray(self.weights[bias])
        self.buffers[op.queries] = rotate(inputs[0], norm.queries if norm else None)
        self.buffers[op.queries] *= query_scales(op.rope, positions).astype(np.float32)
        if not op.keys:
            return
        _, keys, values = inputs
        if norm and norm.norms_values:
            by_head = values.reshape(-1, op.cache.head_width)
            values = self._norm(by_head, None, norm.epsilon, norm.size).reshape(values.shape)
        rounded = quantize_activations if op.cache.is_quantized else _round_to_f16
        sides = rotate(keys, norm.keys if norm else None), values
        heads = (side.reshape(len(side), op.cache.heads, -1) for side in sides)
        stored = np.concatenate([rounded(each, each.shape[-1]) for each in heads], -1)
        for (segment, at), entry in zip(self._rows, stored, strict=True):
            self._slots[op.cache][_slot(op.cache, segment, at)] = entry

    def _attend(self, op: ops.Attend, row: int) -> Floats:
        (segment, position), cache = self._rows[row], op.cache
        queries = self.buffers[op.queries][row].reshape(-1, cache.query_width)
        heads = (np.arange(len(queries)) + op.head_offset) // op.group
        visible = range(position + 1)[-(op.cache.window or 0) :]
        shard, slots = op.cache.shard, self._slots[op.cache]
        held = (at for at in visible if at // PAGE % shard.period in shard.held)
        seen = np.array([slots[_slot(op.cache, segment, at)] for at in held], np.float32)
        entries = seen.reshape(-1, cache.heads, cache.head_width + cache.value_width)[:, heads]
        keys, values = entries[..., : cache.query_width], entries[..., cache.head_width :]
        scores = np.einsum("hd,thd->ht", queries, keys) * op.scale
        if op.sinks:
            scores = np.column_stack([scores, np.asarray(self.weights[op.sinks])])
            values = np.concatenate([values, np.zeros((1, *values.shape[1:]), np.float32)])
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        out: Floats = np.einsum("ht,thd->hd", weights / weights.sum(-1, keepdims=True), values)
        if shard.is_split:
            lse = np.logaddexp.reduce(scores, -1, keepdims=True, initial=-1e30)
            out = np.hstack([out, lse.repeat(ops.LSE_WIDTH, -1)])
        return out.ravel()

    def _merge_attention(self, op: ops.MergeAttention) -> Floats:
        x = self.buffers[op.x].reshape(-1, op.ranks, op.heads, op.head_width + ops.LSE_WIDTH)
        results, lse = x[..., : op.head_width], x[..., -1:]
        total = np.logaddexp.reduce(lse, 1, keepdims=True)
        if op.sinks:
            total = np.logaddexp(total, np.asarray(self.weights[op.sinks])[:, None])
        weights = np.exp(lse - total)
        out: Floats = np.sum(weights * results, 1).reshape(len(x), -1)
        return out

    def _scan(
        self, kind: ops.State, step: Callable[[Floats, int], tuple[Floats, Floats]]
    ) -> Floats:
        """`step` takes a state [head, floats] and a row, and gives the next state and a result."""
        results = list[Floats]()
        for segment in self._batch:
            slots = segment.state or StateSlots()
            states = [np.zeros((kind.heads, kind.floats), np.float32)]
            if segment.start:
                states = [self._states[kind, slots.first_read][slots.accepted]]
            for _ in segment.tokens:
                state, result = step(states[-1], len(results))
                states.append(state)
                results.append(result.ravel())
            self._states[kind, slots.slot] = states[-1 - segment.drafts :]
            for length, slot in slots.snapshots:
                if 0 < length - segment.start < len(states):
                    self._states[kind, slot] = [states[length - segment.start]]
        return np.stack(results)

    def _causal_conv(self, op: ops.CausalConv) -> Floats:
        weight = np.asarray(self.weights[op.weight]).reshape(-1, op.taps, op.head_width)

        def step(state: Floats, row: int) -> tuple[Floats, Floats]:
            seen = np.hstack([state, self.buffers[op.x][row].reshape(len(state), -1)])
            total = np.sum(seen.reshape(weight.shape) * weight, axis=1)
            return seen[:, op.head_width :], total * _sigmoid(total)

        return self._scan(op.state, step)

    def _delta_rule(self, op: ops.DeltaRule) -> Floats:
        heads = np.arange(op.state.heads)

        def unit(buffer: ops.Buffer, row: int) -> Floats:
            x = self.buffers[buffer][row].reshape(-1, op.key_width)
            scaled: Floats = x / np.sqrt(np.sum(x * x, -1, keepdims=True) + ops.L2_EPSILON)
            return scaled[(heads + op.head_offset) // op.group]

        def step(flat: Floats, row: int) -> tuple[Floats, Floats]:
            query, key, decay = unit(op.queries, row), unit(op.keys, row), self.buffers[op.decay]
            decay = decay[row] if op.decays_per_channel else decay[row, heads + op.first_gate]
            beta = _sigmoid(self.buffers[op.beta][row, heads + op.first_gate, None])
            state = flat.reshape(len(heads), op.key_width, -1) * decay.reshape(len(heads), -1, 1)
            value = self.buffers[op.values][row].reshape(len(heads), -1)
            delta = beta * (value - np.einsum("hk,hkv->hv", key, state))
            state = state + key[:, :, None] * delta[:, None]
            return state, np.einsum("hk,hkv->hv", query, state) * op.scale

        return self._scan(op.state, step)


def _activate_and_mul(x: Floats, up: Floats, activation: ops.Activation) -> Floats:
    inner = ops.GELU_LINEAR * x + ops.GELU_CUBIC * x**3 if activation == "gelu_tanh" else x
    if activation == "swiglu_oai":
        inner, up = ops.SWIGLU_ALPHA * x, up + 1
    return x * _sigmoid(inner) * up


def _sigmoid(x: Floats) -> Floats:
    sigmoid: Floats = np.exp(-np.logaddexp(0, -x))
    return sigmoid


def quantize_activations(x: Floats, block: int = BLOCK) -> Floats:
    """Returns `x` as integer matmuls see it: quantised to int8, with a scale for each block."""
    blocks = x.reshape(-1, block)
    scales = np.maximum(np.abs(blocks).max(-1, keepdims=True), 1e-30) / 127
    quantized: Floats = (np.rint(blocks / scales) * scales).astype(x.dtype, copy=False)
    return quantized.reshape(x.shape)


def _round_to_f16(x: Floats, head_width: int) -> Floats:
    """Rounds to f16, under a power-of-two scale for each head that would overflow it."""
    heads = x.reshape(-1, head_width)
    peaks = np.abs(heads).max(-1, keepdims=True).astype(np.float64)
    scales = np.exp2(np.ceil(np.log2(np.maximum(peaks / MAX_F16, 1))))
    rounded: Floats = ((heads / scales).astype(np.float16) * scales).astype(np.float32)
    return rounded.reshape(x.shape)


def _slot(cache: ops.Cache, segment: Segment, position: int) -> int:
    return segment.page_tables[cache.group][position // PAGE] * PAGE + position % PAGE
