"""A call of the user's function, and the programs that it traces to."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autoprec import _jax
from autoprec._blocks import context, kernels
from autoprec._cast import marks
from autoprec._cast.trees import split_arrays
from autoprec._frameworks import wrapping
from autoprec._jax import Array, ClosedJaxpr, is_inexact
from autoprec._policy.dtypes import F32
from autoprec._policy.policy import OFF, Policy
from autoprec._reports.visits import Visit, is_matmul, visit_all

ArgNums = int | Sequence[int] | None

NO_AUTOCAST = Policy(OFF)  # In a report it turns off every block, the exceptions too.


class NotDifferentiable(ValueError):
    """The function traces but its gradient does not, as with a while loop."""


@dataclasses.dataclass(frozen=True)
class Traced:
    """A traced call, without dead code.

    Attributes:
        jaxpr: Takes the call's arrays. A backward pass adds the loss scale as a last input.
        results: Its outputs, grouped by the items of the tuple that it returns.
    """

    jaxpr: ClosedJaxpr
    results: list[list[jax.ShapeDtypeStruct]]

    @functools.cached_property
    def visits(self) -> list[Visit]:
        """Every equation, at any depth."""
        return list(visit_all(self.jaxpr.jaxpr))

    @functools.cached_property
    def has_backward(self) -> bool:
        """Whether any of its ops belongs to a backward pass."""
        return any(visit.place.backward for visit in self.visits)

    def first_result(self) -> "Traced":
        """Returns the part that computes the first group of results."""
        jaxpr, consts = _jax.split_closed(self.jaxpr)
        kept = jaxpr.replace(outvars=jaxpr.outvars[: len(self.results[0])])
        return Traced(_jax.without_dead_code(ClosedJaxpr(kept, consts)), self.results[:1])


def check_arguments(name: str, fn: Any, argnums: Any) -> None:
    """Raises unless `fn` and `argnums` suit the report called `name`."""
    if not callable(fn):
        raise TypeError(
            f"{name} takes a function, and got a {type(fn).__name__}. Write "
            f"{name}(fn, policy)(*args); for a transformed Haiku model, fn is its apply."
        )
    numbers = argnums if isinstance(argnums, (tuple, list)) else [argnums]
    if argnums is not None and not all(type(n) is int and n >= 0 for n in numbers):
        raise TypeError(
            f"argnums={argnums!r} is not the position of an argument. Pass an int from 0, a tuple "
            "of them, or None for the forward pass alone."
        )


class UserCall:
    """A function with its arguments. Arrays are traced, and everything else is passed as it is."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        argnums: ArgNums,
    ) -> None:
        wanted = () if argnums is None else [argnums] if isinstance(argnums, int) else argnums
        if argnums != 0 and max(wanted, default=-1) >= len(args):
            raise ValueError(
                f"argnums={argnums}, but the call has {len(args)} positional arguments. Pass the "
                "position of the parameters."
            )
        self._fn = fn
        self._outermost: list[Policy] = []
        paths, self.arrays, self._join = split_arrays((tuple(args), dict(kwargs)))
        self.names = [("args", "kwargs")[p[0].idx] + jax.tree_util.keystr(p[1:]) for p in paths]
        self.parameters = [
            i
            for i, path in enumerate(paths)
            if path[0].idx == 0 and path[1].idx in wanted and is_inexact(self.arrays[i])
        ]

    @functools.cached_property
    def as_written(self) -> Traced:
        """The forward program under the function's own autocast blocks, if it has any."""

        def record(policy: Policy, depth: int) -> Policy:
            if depth == 0:
                self._outermost.append(policy)
            return policy

        with kernels.UNCAST(True):
            return _trace(lambda *arrays: self._run(self._fn, arrays, override=record), self.arrays)

    @functools.cached_property
    def wrapper(self) -> Policy | None:
        """The policy that the function is wrapped with, as opposed to an exception inside it.

        Its outermost blocks wrap it if they hold all of its matmuls. A loss often has a few of its
        own beside the model's, so they also do if they narrow most of them.
        """
        found = [v.place.mark for v in self.as_written.visits if is_matmul(v.eqn)]
        found = [mark for mark in found if mark is not marks.DISABLED]
        formats = [mark.policy.compute for mark in found if mark and mark.policy]
        narrowed = sum(compute != "f32" for compute in formats)
        if len(formats) < len(found) and 2 * narrowed <= len(found):
            return None
        return max(self._outermost, key=lambda policy: formats.count(policy.compute), default=None)

    @property
    def has_exceptions(self) -> bool:
        """Whether the function has outermost blocks that a report's policy does not replace."""
        wrapper = self.wrapper
        return any(policy != wrapper for policy in self._outermost)

    def why_no_backward(self, forward: Traced) -> str:
        """Returns why `with_backward` makes no sense for this call, or "" if it does."""
        if not self.parameters:
            return "argnums selects no floating-point array"
        if not forward.results or not any(map(is_inexact, forward.results[0])):
            return "the function's first result is not floating-point"
        return ""

    def forward(self, policy: Policy | None, matmul: Any = None, *, plain: bool = False) -> Traced:
        """Traces the function.

        Args:
            policy: What it runs under, or None for its own blocks.
            matmul: Stands in for each format's `run`.
            plain: Whether to turn off the rewrites, in every block and module.
        """
        run = self._under(policy, matmul, plain)
        return _trace(lambda *arrays: run(arrays), self.arrays)

    def with_backward(
        self, policy: Policy | None, matmul: Any = None, *, plain: bool = False
    ) -> Traced:
        """Like `forward`, and adds the gradient of the first result times a loss scale."""
        run = self._under(policy, matmul, plain)

        def both(*inputs: Any) -> list[list[Any]]:
            *arrays, scale = inputs

            def total(parameters: list[Any]) -> tuple[jax.Array, list[Any]]:
                given = dict(zip(self.parameters, parameters, strict=True))
                results = run([given.get(i, array) for i, array in enumerate(arrays)])
                sums = [jnp.real(x).astype(F32).sum() for x in results[0] if is_inexact(x)]
                return sum(sums[1:], sums[0]), results

            _, pullback, results = jax.vjp(
                total, [arrays[i] for i in self.parameters], has_aux=True
            )
            return [*results, *pullback(scale)]

        try:
            return _trace(both, [*self.arrays, np.float32(1)])
        except (ValueError, TypeError, NotImplementedError) as error:
            self.forward(policy, matmul)  # Lets any other mistake speak for itself.
            cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
            raise NotDifferentiable(
                f"JAX cannot differentiate the function: {cause}. Pass argnums=None for the "
                "forward pass alone."
            ) from error

    def _under(self, policy: Policy | None, matmul: Any, plain: bool) -> Callable[..., Any]:
        if policy == NO_AUTOCAST:
            return functools.partial(self._run, self._fn, override=_switched_off)
        wrapper = policy and self.wrapper
        fn = context.autocast(policy)(self._fn) if policy and not wrapper else self._fn
        override = _Replace(wrapper, policy, plain)
        return functools.partial(self._run, fn, override=override, matmul=matmul)

    def _run(
        self, fn: Callable[..., Any], arrays: Sequence[Array], **hooks: Any
    ) -> list[list[Any]]:
        args, kwargs = self._join(arrays)
        with context.reporting(**hooks), wrapping.labelled():
            result = fn(*args, **kwargs)
        items = result if isinstance(result, tuple) else (result,)
        return [split_arrays(item)[1] for item in items]


@dataclasses.dataclass(frozen=True)
class _Replace:
    """Swaps the policy of the outermost blocks. Equal swaps share JAX's caches."""

    old: Policy | None
    new: Policy | None
    plain: bool

    def __call__(self, policy: Policy, depth: int) -> Policy:
        policy = self.new if self.new and (policy, depth) == (self.old, 0) else policy
        return _without_rewrites(policy) if self.plain else policy


def _switched_off(policy: Policy, depth: int) -> Policy:
    return NO_AUTOCAST


def _without_rewrites(policy: Policy) -> Policy:
    rules = [(k, _without_rewrites(v) if isinstance(v, Policy) else v) for k, v in policy.modules]
    return dataclasses.replace(policy, modules=tuple(rules), recompute=False, attention="written")


def _trace(fn: Callable[..., list[list[Any]]], arrays: Sequence[Array]) -> Traced:
    jaxpr, results = jax.make_jaxpr(fn, return_shape=True)(*arrays)
    return Traced(_jax.without_dead_code(jaxpr), results)
