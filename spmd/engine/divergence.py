"""KL divergence: how far a model's predictions are from those of a reference model.

The reference runs first and its predictions wait on disk, so only one model is loaded at a time.
"""

import shutil
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from spmd.engine.perplexity import Score, Windows, with_progress
from spmd.errors import UserError
from spmd.executor.runner import Runner
from spmd.executor.sequence import CachedSequence
from spmd.io.cache_folder import cache_folder
from spmd.kernels.divergence import kl_divergence, log_softmax
from spmd.kernels.formats import Floats
from spmd.sampling.logits_requests import MAX_LOGIT_GAP, AllLogits
from spmd.units import megabytes

ROWS = 64  # of logits in memory at a time
STEP = np.float32(MAX_LOGIT_GAP / 0xFFFF)  # a logit is kept as 16 bits of its gap to the largest


class Divergence(NamedTuple):
    kl_divergence: float  # in nats, the mean over the tokens
    same_top_token: float  # the part of the positions at which both models' likeliest token agrees


class Reference:
    """A model's logits for some windows, in a temporary file."""

    def __init__(self, runner: Runner, windows: Windows) -> None:
        self.windows = windows
        size = 2 * runner.manifest.spec.vocabulary * sum(len(each) - 1 for each in windows)
        folder = cache_folder("")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if size > (free := shutil.disk_usage(folder).free):
                raise OSError(f"{megabytes(free)} are free")
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            for logits in _logits(runner, windows, "Scoring the reference"):
                gaps = np.minimum(logits.max(1, keepdims=True) - logits, MAX_LOGIT_GAP)
                # Rounded up, so that only the largest has the gap 0.
                self._file.write(np.ceil(gaps / STEP).clip(0, 0xFFFF).astype(np.uint16).data)
        except OSError as error:
            raise UserError(
                f"cannot keep {megabytes(size)} of the reference's logits in {folder} "
                f"({error.strerror or error}); give fewer --windows, or set SPMD_CACHE"
            ) from error

    def compare(self, runner: Runner) -> tuple[Score, Divergence]:
        """Scores a model that has the same vocabulary."""
        targets = np.array(self.windows)[:, 1:]
        nlls, divergences, agrees = np.zeros((3, targets.size))
        self._file.seek(0)
        done = 0
        for logits in _logits(runner, self.windows, "Scoring"):
            gaps = np.frombuffer(self._file.read(2 * logits.size), np.uint16).reshape(logits.shape)
            own, rows = log_softmax(logits), slice(done, done + len(logits))
            nlls[rows] = -own[range(len(own)), targets.flat[rows]]
            divergences[rows] = kl_divergence(log_softmax(gaps * -STEP), own)
            agrees[rows] = gaps.argmin(1) == logits.argmax(1)
            done = rows.stop
        found = Divergence(max(float(divergences.mean()), 0.0), float(agrees.mean()))
        return Score.of(nlls.reshape(targets.shape)), found


def _logits(runner: Runner, windows: Windows, label: str) -> Iterator[Floats]:
    """Yields whole rows, a few at a time, for every token but a window's last."""
    for window in with_progress(windows, label):
        sequence, inputs = CachedSequence(runner), window[:-1]
        for start in range(0, len(inputs), ROWS):
            tokens = inputs[start : start + ROWS]
            rows = sequence.extend(tokens, [AllLogits()] * len(tokens))
            yield np.frombuffer(b"".join(rows), np.float32).reshape(len(tokens), -1)
