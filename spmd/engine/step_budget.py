"""Sizing a step's prefill by time, so that a long prompt does not freeze others' streams."""

from spmd.parallel.plan import STEP_ROWS

STREAM_GAP_SECONDS = 0.5
DECODE_STEPS = (
    3  # where decoding alone is slow, a step with prefill may last this many of its steps
)
MIN_PREFILL_ROWS = 8


class PrefillBudget:
    """How many prompt tokens fit in a step that a streaming client waits for."""

    def __init__(self) -> None:
        self._rows_per_s = self._decode_s = 0.0

    @property
    def rows(self) -> int:
        seconds = max(STREAM_GAP_SECONDS, DECODE_STEPS * self._decode_s)
        return min(max(int(self._rows_per_s * seconds), MIN_PREFILL_ROWS), STEP_ROWS)

    def record(self, prefill_rows: int, seconds: float) -> None:
        """The rate includes a step's fixed cost, so `rows` settles where a whole step fits."""
        if not prefill_rows:
            self._decode_s += (seconds - self._decode_s) / 8
        elif prefill_rows >= self.rows:
            self._rows_per_s = prefill_rows / seconds
        elif seconds > STREAM_GAP_SECONDS:  # a prompt's short tail says little, unless it is slow
            self._rows_per_s = min(self._rows_per_s, prefill_rows / seconds)
