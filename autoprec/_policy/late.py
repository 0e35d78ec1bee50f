"""Settings that come from absl flags, which have no value until `app.run` has parsed them."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from absl import flags

T = TypeVar("T")


class Unread:
    """A value that is made from flags which were not yet parsed. Reading it makes it."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.make = make

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Libraries probe for protocols.
            raise AttributeError(name)
        return getattr(self.make(), name)

    def __eq__(self, other: object) -> bool:
        return self.make() == value_of(other)

    def __hash__(self) -> int:
        return hash(self.make())

    def __reduce__(self) -> Any:
        return copy.copy, (self.make(),)  # A pickle holds the value, and no flag.

    def __repr__(self) -> str:
        try:
            return repr(self.make())
        except flags.UnparsedFlagAccessError:
            return "<from a flag that is not yet parsed>"


def is_late(value: Any) -> bool:
    """Returns whether `value` stands for a flag's value."""
    return isinstance(value, (flags.FlagHolder, Unread))


def value_of(value: Any) -> Any:
    """Returns what a flag holds now, or anything else as it is."""
    if isinstance(value, Unread):
        return value.make()
    if not isinstance(value, flags.FlagHolder):
        return value
    try:
        return value.value
    except flags.UnparsedFlagAccessError:
        raise flags.UnparsedFlagAccessError(
            f"--{value.name} is needed before the flags are parsed. Models and optimizers may be "
            "defined at module level, but run them in the function that you pass to app.run."
        ) from None


def reader(read: Callable[[Any], T], value: Any) -> Callable[[], T]:
    """Returns `lambda: read(value)`. Unless `value` is a flag, a bad one fails here and now."""
    if is_late(value):
        return lambda: read(value)
    result = read(value)
    return lambda: result
