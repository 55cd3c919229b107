"""Measuring how much KL divergence each matrix causes when it alone is rounded.

One short window is run with each matrix rounded in turn, which gives that matrix's error in the
residual stream. A copy of the window then carries the sublayer's errors through the rest of the
model, and the divergence at the end is shared among the matrices by the size of their errors.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from spmd.calibration.hessians import Hessian
from spmd.calibration.sublayers import LoadedSublayer, embed, read_rows, working_header
from spmd.io.sources.source import Source
from spmd.kernels.divergence import kl_divergence, log_softmax
from spmd.kernels.format_registry import FORMATS
from spmd.kernels.formats import LANES, Floats
from spmd.kernels.quantize import Quantizer, Weighting

FORMAT = "q3_t"  # that matrices are rounded to
HESSIAN_WINDOWS = 4  # for the error feedback of that rounding
PROBE_TOKENS = 256
VOCABULARY = 4096  # of the text's commonest tokens, which stand in for all
# Errors are scaled to this part of the stream's energy: far above the noise of 8-bit activations,
# and small enough that divergence still grows with their square.
PROBE_ENERGY = 0.005
TINY = 1e-20


class Sensitivities(NamedTuple):
    divergences: dict[str, float]  # for each matrix, in FORMAT
    # A tied embedding is also looked up, where plain squared error counts. This weighs that error
    # against the Hessian of the LM head.
    ridge: float


class _Probe(NamedTuple):
    shares: dict[str, float]  # of its divergence, that each matrix would cause unscaled
    residual: Floats

    @classmethod
    def of(cls, residual: Floats, errors: dict[str, Floats]) -> "_Probe":
        energy = np.square(residual).sum(1) + TINY
        sizes = {name: float((np.square(e).sum(1) / energy).mean()) for name, e in errors.items()}
        scale = (PROBE_ENERGY / (sum(sizes.values()) + TINY)) ** 0.5
        shares = {name: size / PROBE_ENERGY for name, size in sizes.items()}
        return cls(shares, residual + np.float32(scale) * sum(errors.values()))


def measure(
    source: Source, quantizer: Quantizer, windows: Sequence[Sequence[int]]
) -> Sensitivities:
    def rounded(rows: Floats, weighting: Weighting = None) -> Floats:
        padded = np.pad(rows, [(0, -len(rows) % LANES), (0, 0)])
        return quantizer.encode(padded, FORMATS[FORMAT], 1, weighting).decode()[: len(rows)]

    spec, header = source.spec, working_header(source)
    samples = [embed(source, each) for each in windows[:HESSIAN_WINDOWS]]
    clean = embed(source, windows[-1][:PROBE_TOKENS])
    lookup_error = rounded(clean) - clean
    probes = [_Probe.of(clean, {"embedding": lookup_error})]
    for index in tqdm(range(spec.sublayer_count), "Measuring", unit="sublayer", delay=0.5):
        sublayer = LoadedSublayer(source, quantizer, header, index)
        trials = sublayer.load(sublayer.gather(samples).jobs(), FORMAT)
        changed = {name: sublayer.advance([clean], {name: trials[name]})[0] for name in trials}
        clean, *carried = sublayer.advance([clean, *(each.residual for each in probes)])
        probes = [_Probe(probe.shares, each) for probe, each in zip(probes, carried, strict=True)]
        if changed:
            probes.append(_Probe.of(clean, {n: changed[n] - clean for n in sublayer.matrices}))
        del sublayer, trials  # before the next is loaded

    common = Counter(chain(*windows)).most_common(VOCABULARY)
    table = read_rows(source, spec.lm_head.role, sorted(token for token, _ in common))
    expected = log_softmax(clean @ table.T)

    def divergence(logits: Floats) -> float:
        return max(float(kl_divergence(expected, log_softmax(logits)).mean()), TINY)

    found: dict[str, float] = {}
    for shares, hidden in probes:
        whole = divergence(hidden @ table.T)
        found |= {name: share * whole for name, share in shares.items()}
    hessian = Hessian(spec.hidden)
    hessian.add(np.concatenate(samples))
    logits = clean @ rounded(table, hessian.feedback()).T
    if not spec.lm_head.tied:
        return Sensitivities(found | {"output": divergence(logits)}, 0.0)
    lookup_squares = np.square(lookup_error / spec.embedding.scale).sum(1).mean()
    logit_squares = np.square(logits - clean @ table.T).mean()
    ridge = found["embedding"] / (lookup_squares + TINY) * logit_squares / divergence(logits)
    found["embedding"] += divergence(logits)
    return Sensitivities(found, float(ridge))
