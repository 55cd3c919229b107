"""Hooks that run before a rank exits early. Any thread may run them."""

import threading
from collections.abc import Callable
from contextlib import suppress

MAX_HOOK_SECONDS = 2


class Shutdown:
    def __init__(self) -> None:
        self.hooks: list[Callable[[str], None]] = []  # each is given the reason
        self.is_orderly = False  # whether, after a signal, the job will end by itself

    def run_hooks(self, reason: str) -> None:
        def run() -> None:
            while self.hooks:
                with suppress(Exception):
                    self.hooks.pop(0)(reason)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        thread.join(MAX_HOOK_SECONDS)
