"""Runs a matmul that unpacks a weight, so that no pass holds the wide weight for long."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from autoprec import _jax
from autoprec._jax import Array


def unpacking_late(fn: Callable[..., list[Array]], arrays: Sequence[Array], other: int) -> Any:
    """Returns `fn(*arrays)`, of which the `other` one is the matmul's other operand.

    The weight waits for that, or XLA would unpack every layer in one kernel at the start. The
    backward pass unpacks it again, and waits for the gradient.
    """

    def waiting(*xs: Array) -> list[Array]:
        rest, x = _jax.after([*xs[:other], *xs[other + 1 :]], xs[other])
        return fn(*rest[:other], x, *rest[other:])

    def jvp(xs: Sequence[Array], tangents: Sequence[Array]) -> Any:
        moving, again = _jax.nonzero(tangents), functools.partial(_jax.checkpoint, barrier=True)
        dots = _jax.pushed(functools.partial(again, fn), xs, moving)[1]
        return _jax.pushed(waiting, xs, moving)[0], dots

    call: Any = jax.custom_jvp(waiting)
    call.defjvp(jvp, symbolic_zeros=True)
    return call(*arrays)
