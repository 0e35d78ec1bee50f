"""Tells autocast whether the loss scale reaches every gradient of a loss.

It does not reach one that the loss itself takes, as a gradient penalty does.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import jaxprs_in_params, set_current_trace

from autoprec import _jax
from autoprec._cast.region import SCALED
from autoprec._jax import AnyJaxpr, Params, Primitive, dtype_of
from autoprec._policy import safety
from autoprec._policy.dtypes import FP16

T = TypeVar("T")


class _InnerGradientError(Exception):
    """The loss takes a gradient in float16."""


def run(differentiate: Callable[[], T], *, scaled: bool) -> T:
    """Returns the result of a function that differentiates a loss under `checking`."""
    with contextlib.suppress(_InnerGradientError), SCALED(scaled):
        return differentiate()
    with SCALED(False):
        return differentiate()


@contextlib.contextmanager
def checking() -> Iterator[None]:
    """Stops a loss that relies on the loss scale where it takes a gradient in float16."""
    trace = _jax.current_trace()
    with set_current_trace(_Checker(trace) if SCALED.value else trace):
        yield


class _Checker(_jax.Interceptor):
    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        self._depth = len(_jax.name_stack().stack)

    def intercept(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        backward = _is_backward(_jax.name_stack().stack[self._depth :])
        if _holds_gradient(primitive, params, map(jax.typeof, args), backward):
            raise _InnerGradientError
        with set_current_trace(self.parent_trace):
            return primitive.bind(*args, **params)


def _is_backward(names: Sequence[Any]) -> bool:
    return any(not _jax.is_scope(x) and x.name == "transpose" for x in names)


def _holds_gradient(primitive: Primitive, params: Params, avals: Any, backward: bool) -> bool:
    """Returns whether an op, or one in its programs, is a backward pass's and reads float16."""

    def search(jaxpr: AnyJaxpr) -> bool:
        for eqn in jaxpr.eqns:
            inside = backward or _is_backward(eqn.source_info.name_stack.stack)
            if _holds_gradient(eqn.primitive, eqn.params, (x.aval for x in eqn.invars), inside):
                return True
        return False

    if backward and any(dtype_of(aval) == FP16 for aval in avals):
        return True
    is_call = safety.lookup(primitive.name).kind == safety.CALL
    bodies = jaxprs_in_params(params) if is_call else ()
    return any(_jax.cached_on(x, (_Checker, backward), search) for x in bodies)
