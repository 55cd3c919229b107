"""What a rank does in its last moments, whichever thread finds that they have come."""

import threading
from collections.abc import Callable
from contextlib import suppress

FAREWELL_SECONDS = 2


class Shutdown:
    def __init__(self) -> None:
        self.hooks: list[Callable[[str], None]] = []  # each is given the reason
        self.is_orderly = False  # whether, after a signal, the job will end by itself

    def run_hooks(self, reason: str) -> None:
        def say() -> None:
            while self.hooks:
                with suppress(Exception):
                    self.hooks.pop(0)(reason)

        thread = threading.Thread(target=say, daemon=True)
        thread.start()
        thread.join(FAREWELL_SECONDS)
