"""What the rest of autoprec knows of each framework."""

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

Intercept = Callable[[], contextlib.AbstractContextManager[Any]]


@dataclasses.dataclass(frozen=True)
class Framework:
    """One library of modules. autoprec never imports it, and ignores it until the user has.

    Attributes:
        name: The Python module that holds its `Module` class. Reports skip source lines in the
            same top-level package, for the user's line that called them.
        intercept: Opens inside every block, and sends each module's calls to `calls.run`.
        is_layer: For a library without interceptors: which subclasses of its `Module` get their
            methods wrapped instead. Their paths are the attributes that lead to them.
    """

    name: str
    intercept: Intercept | None = None
    is_layer: Callable[[type], bool] | None = None

    @property
    def base(self) -> Any:
        """Its `Module` class, or None until it has been imported."""
        return getattr(sys.modules.get(self.name), "Module", None)


FRAMEWORKS: list[Framework] = []


def register(framework: Framework) -> None:
    FRAMEWORKS.append(framework)


def outermost_only(generator: Callable[[], Iterator[None]]) -> Intercept:
    """Like `contextlib.contextmanager`, but it does nothing where its thread is already in it."""
    thread, context = threading.local(), contextlib.contextmanager(generator)

    @contextlib.contextmanager
    def entered() -> Iterator[None]:
        was_open, thread.is_open = getattr(thread, "is_open", False), True
        try:
            with contextlib.nullcontext() if was_open else context():
                yield
        finally:
            thread.is_open = was_open

    return entered
