"""`--calibrate`: error feedback from the model's own activations on a text."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from spmd.calibration.allocation import share_bits
from spmd.calibration.hessians import Hessian
from spmd.calibration.sensitivity import measure
from spmd.calibration.sublayers import LoadedSublayer, embed, working_header
from spmd.errors import UserError
from spmd.io.header import Header
from spmd.io.mixes import MIXES
from spmd.io.rounding import Job, plain_jobs
from spmd.io.sources.source import Source
from spmd.kernels.formats import Floats
from spmd.kernels.quantize import Quantizer
from spmd.models.spec import EMBEDDING
from spmd.models.tensors import Tensor
from spmd.text.limits import read_text_file
from spmd.text.tokenizer import Tokenizer

WINDOW = 512
MIN_WINDOWS, MAX_WINDOWS = 2, 64
FIRST_TOKENS = 16  # for each window


class TextRounding:
    key = None

    def __init__(self, source: Source, path: Path) -> None:
        spec = source.spec
        if spec.embedding.per_layer or len(spec.cuts) < spec.sublayer_count:
            raise UserError(
                "--calibrate runs each sublayer alone, so it cannot have per-layer embeddings or a "
                "shared KV cache; use --imatrix, or neither"
            )
        tokenizer = Tokenizer(source.text.tokenizer_json)
        self._source, self._ridge = source, 0.0
        self._windows = _read_windows(source, tokenizer, path)
        self._first_tokens = _first_tokens(source, tokenizer, self._windows)

    def formats(self, header: Header, quantizer: Quantizer) -> dict[str, str]:
        divergences, self._ridge = measure(self._source, quantizer, self._windows)
        return share_bits(header, divergences) if header.quant in MIXES else header.formats

    def jobs(self, quantizer: Quantizer, tensors: Iterable[Tensor]) -> Iterator[Job]:
        left = {each.name: each for each in tensors}
        for job in self._multiplied(quantizer):
            left.pop(job.tensor.name, None)
            yield job
        yield from plain_jobs(self._source, left.values())

    def _multiplied(self, quantizer: Quantizer) -> Iterator[Job]:
        """Yields each matrix as soon as the text has been through it."""

        def run(header: Header, indexes: range, previous: Sequence[Floats] = ()) -> Iterator[Job]:
            for index in indexes:
                sublayer = LoadedSublayer(source, quantizer, header, index)
                inputs = sublayer.gather(streams, previous)
                del sublayer
                yield from inputs.jobs()
                del inputs

        source, header = self._source, working_header(self._source)
        streams = [embed(source, each) for each in self._windows]
        streams += [embed(source, [each]) for each in self._first_tokens]
        yield from run(header, range(source.spec.sublayer_count))
        del streams[len(self._windows) :]
        hessian = Hessian(source.spec.hidden)
        for hidden in streams:
            hessian.add(hidden)
        *_, table = header.sublayer_tensors(source.spec.sublayer_count - 1)
        yield Job(table, 0, hessian.feedback(ridge=self._ridge))
        if header.mtp:
            previous = [np.pad(streams.pop(0)[:-1], [(1, 0), (0, 0)]) for _ in self._windows]
            streams = [embed(source, each) for each in self._windows]
            yield from run(header.mtp, range(EMBEDDING, 0), previous)
            del previous
            yield from run(header.mtp, range(header.mtp.spec.sublayer_count - 1))


def _first_tokens(source: Source, tokenizer: Tokenizer, windows: list[list[int]]) -> list[int]:
    """Returns many tokens to run alone, special ones among them.

    A model turns whatever token comes first into its attention sink. If rounding sends that token
    to another expert, all that follows is ruined, and a text has too few first positions to show
    it. A dense model has no such cliff, and loses by the weight that these tokens get.
    """
    if not any(each.experts for each in source.spec.tensors()):
        return []
    count, seen = FIRST_TOKENS * len(windows), sorted(set(chain(*windows)))
    special = [each for each in sorted(tokenizer.special_tokens) if each < source.spec.vocabulary]
    return special[: count // 8] + seen[:: -(-len(seen) // count)]


def _read_windows(source: Source, tokenizer: Tokenizer, path: Path) -> list[list[int]]:
    """Returns windows from all over the text, each of which starts as a prompt would."""
    tokens, start = tokenizer.encode(read_text_file(path), add_bos=False), tokenizer.encode("")
    source.spec.check_tokens(start + tokens)
    size = min(WINDOW, source.spec.default_context)
    if (count := len(tokens) // size) < MIN_WINDOWS:
        raise UserError(
            f"{path} has {len(tokens)} tokens; --calibrate needs {MIN_WINDOWS * size}, "
            f"and is best with {MAX_WINDOWS * size}"
        )
    chosen = np.linspace(0, count, min(count, MAX_WINDOWS), endpoint=False).astype(int) * size
    return [(start + tokens[first : first + size])[:size] for first in chosen]
