"""A one-line progress bar that appears only once the wait is noticeable."""

import sys
import threading
import time
from typing import Self

_DELAY_SECONDS = 2.0
_WIDTH = 24


def _is_interactive() -> bool:
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


class Progress:
    """Shown always if `show`, never if it is False, and if None where a person waits.

    It writes plain carriage returns: Rich's live display needs widgets in a notebook.
    """

    def __init__(self, title: str, show: bool | None) -> None:
        if not isinstance(show, bool | None):
            raise TypeError(f"progress={show!r} must be True, False or None.")
        self.is_on = _is_interactive() if show is None else show
        self._title = title
        self._delay = 0.0 if show else _DELAY_SECONDS
        self._stage, self._done, self._total = "", 0, 0
        self._lock = threading.Lock()
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._tick, daemon=True)

    def stage(self, name: str, total: int = 0) -> None:
        with self._lock:
            self._stage, self._done, self._total = name, 0, total

    def advance(self, amount: int = 1) -> None:
        with self._lock:
            self._done += amount

    def __enter__(self) -> Self:
        if self.is_on:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        if self.is_on:
            self._thread.join()

    def _tick(self) -> None:
        start = time.monotonic()
        if self._delay and self._finished.wait(self._delay):
            return
        self._write(start, "")
        while not self._finished.wait(0.2):
            self._write(start, "")
        self._write(start, "\n")

    def _write(self, start: float, end: str) -> None:
        with self._lock:
            share, stage = self._done / max(self._total, 1), self._stage
        bar = ("#" * round(share * _WIDTH)).ljust(_WIDTH, "-")
        elapsed = time.monotonic() - start
        line = f"{self._title} [{bar}] {share:4.0%} {elapsed:.0f}s {stage:<12}"
        print(f"\r{line}", end=end, file=sys.stderr, flush=True)
