"""Finds the float32 value behind a loss that is declared in 16 bits.

Autocast computes the loss of a bfloat16 model in float32, and rounds it last, to keep the type
that the program declared. A loss of 5 would then move in steps of 0.03.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import set_current_trace

from autoprec import _jax
from autoprec._cast.trees import is_narrow
from autoprec._jax import Eqn, Primitive
from autoprec._policy.dtypes import F32


@contextlib.contextmanager
def watching() -> Iterator[Callable[[Any], Any]]:
    """Yields a function that undoes a scalar's rounding, if the block rounded it from float32."""
    watcher = _Watcher(_jax.current_trace())
    try:
        with set_current_trace(watcher):
            yield watcher.before_rounding
    finally:
        watcher.roundings.clear()  # JAX's caches can keep a trace alive.


class _Watcher(_jax.Interceptor):
    """Passes every op on, and notes each scalar that is rounded, also as a jit's last act."""

    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        self.roundings: list[tuple[Any, Any]] = []

    def before_rounding(self, x: Any) -> Any:
        x = _jax.resolved(x)
        return next((wide for rounded, wide in self.roundings if rounded is x), x)

    def intercept(self, primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
        with set_current_trace(self.parent_trace):
            if primitive.name == _jax.JIT:
                results, sources = _jax.jit_with_sources(args, params, _is_rounding)
                self.roundings += [(results[i], wide) for i, wide in sources.items()]
                return results
            result = primitive.bind(*args, **params)
        if primitive is lax.convert_element_type_p and jax.typeof(result).shape == ():
            wide = self.before_rounding(args[0])  # Casting it back up does not undo a rounding.
            if _rounds(jax.typeof(wide), result) or (wide is not args[0] and result.dtype == F32):
                self.roundings.append((result, wide))
        return result


def _is_rounding(eqn: Eqn) -> bool:
    is_cast = eqn.primitive is lax.convert_element_type_p
    return is_cast and _rounds(eqn.invars[0].aval, eqn.outvars[0].aval)


def _rounds(before: Any, after: Any) -> bool:
    return before.shape == () and before.dtype == F32 and is_narrow(after)
