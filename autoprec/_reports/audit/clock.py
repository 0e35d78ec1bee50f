"""Says what a long audit is doing, and ends a search whose time is up."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator

_SECONDS_BETWEEN_LINES = 5.0


class OutOfTime(Exception):
    """The search has used its time budget."""


class Clock:
    """Runs look at it between ops. An audit that takes a few seconds prints nothing.

    Attributes:
        stage: What the next line of progress says.
    """

    def __init__(self, *, progress: bool) -> None:
        self.stage = ""
        self._start = time.monotonic()
        self._next_line = self._start + _SECONDS_BETWEEN_LINES if progress else math.inf
        self._deadline = math.inf
        self._spent = 0.0

    @contextlib.contextmanager
    def budget(self, seconds: float | None) -> Iterator[None]:
        """Makes `tick` raise `OutOfTime` once such blocks have taken `seconds` in all."""
        start = time.monotonic()
        self._deadline = start + (seconds or math.inf) - self._spent
        try:
            yield
        finally:
            self._deadline = math.inf
            self._spent += time.monotonic() - start

    def tick(self) -> None:
        """Prints a line if one is due."""
        now = time.monotonic()
        if now >= self._deadline:
            raise OutOfTime
        if now >= self._next_line:
            print(f"audit, {now - self._start:.0f} s: {self.stage}", file=sys.stderr, flush=True)
            self._next_line = now + _SECONDS_BETWEEN_LINES
