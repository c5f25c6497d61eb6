"""A progress bar that appears only once the wait is noticeable.

The work only counts. A thread waits out the delay and then draws the count, so the bar
also appears in the middle of a long compilation, and a quick call never imports tqdm.
"""

import sys
import threading
from typing import Self

_DELAY_SECONDS = 2.0
_REDRAW_SECONDS = 0.2
_BAR_FORMAT = "{desc} |{bar:24}| {percentage:3.0f}% {elapsed}{postfix}"


def _is_interactive() -> bool:
    """Whether standard error goes to a notebook or a terminal."""
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


class Progress:
    """A context that shows how far the work inside it has come.

    With `show=None`, the bar appears after two seconds, in a terminal or a notebook.
    True shows it at once and anywhere, and False never.
    """

    def __init__(self, title: str, show: bool | None) -> None:
        if not isinstance(show, bool | None):
            raise TypeError(f"progress={show!r} must be True, False or None.")
        self.is_on = _is_interactive() if show is None else show
        self._stage, self._done, self._total = "", 0, 0
        self._lock = threading.Lock()
        self._finished = threading.Event()
        delay = 0.0 if show else _DELAY_SECONDS
        self._thread = threading.Thread(
            target=self._draw, args=(title, delay), daemon=True
        )

    def stage(self, name: str, total: int = 0) -> None:
        """Starts the bar again, for a stage with `total` units of work."""
        with self._lock:
            self._stage, self._done, self._total = name, 0, total

    def advance(self, amount: int = 1) -> None:
        """Counts units of work as done. Any thread may call it."""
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

    def _draw(self, title: str, delay: float) -> None:
        """Redraws the bar from the end of the delay to the end of the work."""
        if delay and self._finished.wait(delay):
            return
        # In a notebook, tqdm.auto and Rich need widgets. This one writes plain text.
        from tqdm import tqdm

        with tqdm(desc=title, total=1, bar_format=_BAR_FORMAT) as bar:
            is_finished = False
            while not is_finished:
                is_finished = self._finished.wait(_REDRAW_SECONDS)
                with self._lock:
                    bar.n = min(self._done / max(self._total, 1), 1)
                bar.set_postfix_str(self._stage)
