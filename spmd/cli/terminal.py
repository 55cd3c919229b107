"""Reading lines of any length from the user's terminal.

In its usual canonical mode, a terminal drops all but the first 4095 bytes of a line. So that mode
is turned off, and the echo and the erase keys that it provides are done here.
"""

import codecs
import os
import select
import signal
import subprocess
import termios
import threading
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from spmd.cli.display import say
from spmd.distributed.mpirun_process import find_starter

MAX_CANONICAL_BYTES = 4095
POLL_SECONDS = 0.2
LOCAL_FLAGS, CONTROL_CHARS = 3, 6  # places in the list that termios.tcgetattr returns


class Terminal:
    def __init__(self, descriptor: int, reader: int) -> None:
        """`reader` is the process that reads it: this one, or the mpirun that passes input on."""
        self._descriptor, self._group = descriptor, os.getpgid(reader)
        self._restorer: subprocess.Popen[bytes] | None = None
        self._mutex, self._is_closed = threading.Lock(), False
        self._keys = termios.tcgetattr(descriptor)[CONTROL_CHARS]
        self._was_typed_ahead = bool(select.select([0], [], [], 0)[0])
        self._characters = self._read_characters()
        self._unechoed = list[str]()

    @classmethod
    def find(cls) -> "Terminal | None":
        """Returns the terminal that standard input comes from, if it is on this host."""
        if os.isatty(0):
            return cls(os.dup(0), os.getpid())
        if (starter := find_starter()) and starter.is_mpirun:
            with suppress(OSError):
                pids = os.getpid(), starter.child.pid, starter.process.pid
                own, given, source = (Path(f"/proc/{pid}/fd/0") for pid in pids)
                is_terminal = str(source.resolve()).startswith(("/dev/pts/", "/dev/tty"))
                if is_terminal and own.samefile(given):  # a wrapper may have redirected our input
                    return cls(os.open(source, os.O_RDWR | os.O_NOCTTY), starter.process.pid)
        return None

    def take_over(self) -> None:
        """Turns canonical mode off, unless the job is in the background."""
        with self._mutex, suppress(termios.error):
            mode = termios.tcgetattr(self._descriptor)
            if self._is_closed or not mode[LOCAL_FLAGS] & termios.ICANON or self._is_background():
                return
            self._restorer = self._restorer or self._start_restorer()
            mode[LOCAL_FLAGS] &= ~(termios.ICANON | termios.ECHO)
            mode[CONTROL_CHARS][termios.VMIN], mode[CONTROL_CHARS][termios.VTIME] = 1, 0
            # mpirun gives each rank a process group of its own, which this signal would stop.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
            try:
                termios.tcsetattr(self._descriptor, termios.TCSANOW, mode)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def restore(self) -> None:
        """Restores the terminal's mode. Any thread may call it, and more than once."""
        with self._mutex:
            if self._restorer and not self._is_closed:
                self._restorer.communicate()
            self._is_closed = True

    def readline(self) -> str:
        """Returns a line with its newline, or nothing at the end of the input."""
        line = list[str]()
        for character in self._characters:
            # An end-of-file key that was pressed in canonical mode arrives as a zero.
            if character == "\0" or self._is_key(character, termios.VEOF):
                if not line:
                    break
            elif character == "\b" or self._is_key(character, termios.VERASE):
                self._erase(line, len(line) - 1)
            elif self._is_key(character, termios.VWERASE):
                self._erase(line, "".join(line).rstrip().rfind(" ") + 1)
            elif self._is_key(character, termios.VKILL):
                self._erase(line, 0)
            else:
                line.append(character)
                self._unechoed.append(_echo_form(character))
                if character == "\n":
                    break
        self._echo()
        text, was_early, self._was_typed_ahead = "".join(line), self._was_typed_ahead, False
        if was_early and len(text.encode(errors="surrogateescape")) == MAX_CANONICAL_BYTES + 1:
            say("The terminal cut that line, as it came before the prompt. Enter it again.")
            return "\n"
        return text

    def _read_characters(self) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape")
        while True:
            self._echo()
            self.take_over()  # again, since a shell resets the mode after Ctrl-Z
            if select.select([0], [], [], POLL_SECONDS)[0]:
                if not (data := os.read(0, 1 << 16)):
                    return
                yield from decoder.decode(data)

    def _is_key(self, character: str, key: int) -> bool:
        return character.isascii() and character.encode() == self._keys[key]

    def _erase(self, line: list[str], start: int) -> None:
        columns = sum(map(_columns, "".join(map(_echo_form, line[start:]))))
        self._unechoed.append("\b \b" * columns)
        del line[start:]

    def _echo(self) -> None:
        text, self._unechoed = "".join(self._unechoed), []
        with suppress(OSError), open(self._descriptor, "wb", closefd=False) as terminal:
            terminal.write(text.encode(errors="surrogateescape"))

    def _is_background(self) -> bool:
        try:
            return os.tcgetpgrp(self._descriptor) != self._group
        except OSError:  # it is not our controlling terminal, so it has no job control
            return False

    def _start_restorer(self) -> subprocess.Popen[bytes]:
        """Starts a shell that restores the mode when its input closes, so even after SIGKILL."""
        saved = subprocess.check_output(["stty", "-g"], stdin=self._descriptor, text=True)
        return subprocess.Popen(
            ["sh", "-c", 'read -r _; exec stty "$0" <&1', saved.strip()],
            stdin=subprocess.PIPE,
            stdout=self._descriptor,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


def _echo_form(character: str) -> str:
    """Returns a control character as ^X, so that an arrow key does not move the cursor."""
    is_control = character < " " and character not in "\t\n"
    return f"^{chr(ord(character) + 64)}" if is_control else character


def _columns(character: str) -> int:
    if unicodedata.combining(character):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1
