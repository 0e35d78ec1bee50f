"""The replacement for a chain."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from autoprec import _jax
from autoprec._cast.values import NARROW, cast
from autoprec._rewrites.recompute import derivative, narrowing, peepholes
from autoprec._rewrites.recompute.derivative import Chain
from autoprec._rewrites.recompute.keeping import Kept
from autoprec._rewrites.window import Window


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """How to emit a chain.

    Attributes:
        name: What `explain` calls it.
        why: What `explain` says of it.
        run: Maps the chain's inputs to its results, and to what else `rebuilds` needs. The results
            are as computed. If the consumer is a matmul, its operand follows.
        narrowed: Whether any op runs in 16 bits.
        rebuilds: Maps those two to the operand once more, if a matmul need not save it.
    """

    name: str
    why: str
    run: Callable[..., tuple[list[Any], list[Any]]]
    narrowed: bool
    rebuilds: Kept | None = None


@_jax.cache
def plan(window: Window, dtype: np.dtype | None, narrow: np.dtype, recompute: bool) -> Plan | None:
    """Returns a chain's replacement, or None if its first copy is as good.

    Args:
        window: The chain.
        dtype: The dtype in which a matmul reads its one result; None for other consumers.
        narrow: The dtype of its safe ops.
        recompute: Whether the backward pass should compute it again.
    """
    narrowed = narrowing.narrowable(window) if narrow in NARROW else set()
    forward = functools.partial(narrowing.run, window, narrowed, narrow)
    if not recompute:

        def run(*arrays: Any) -> tuple[list[Any], list[Any]]:
            return [cast(*forward(*arrays), dtype)], []  # type: ignore[call-arg]

        why = "safe ops that lead to a matmul run in the policy's activation_dtype"
        return Plan("narrow_activations", why, run, True) if narrowed else None

    @functools.cache
    def chain(*avals: Any) -> Chain:
        jaxpr = _jax.split_closed(_jax.inlined(_jax.trace(forward, avals)))[0]
        return Chain(peepholes.pool_before_relu(jaxpr), window.inputs, dtype)

    def recompute_(*arrays: Any) -> tuple[list[Any], list[Any]]:
        found = chain(*map(jax.typeof, arrays))
        return derivative.recomputing(found, found.rebuilding if rebuilds else None)(*arrays)

    stored = (x.aval if x.dtype is None else x.aval.update(dtype=x.dtype) for x in window.inputs)
    rebuilds = chain(*stored).rebuilding if narrow in NARROW else None
    recompute_.__name__ = "recompute"
    why = "the backward pass computes these cheap ops again, rather than saving float32 values"
    # The jit lets JAX differentiate the chain once for all layers.
    return Plan("recompute", why, jax.jit(recompute_), bool(narrowed), rebuilds)
