"""The JAX trace that hands every primitive to the caster.

It has no tracers and stages nothing, so Python control flow, side effects and eager calls work
as they do without it.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, set_current_trace

from autoprec import _jax
from autoprec._cast import marks, misses
from autoprec._cast.op import Op
from autoprec._cast.region import CURRENT, Site
from autoprec._cast.values import NARROW, Table, Value, dtype_of
from autoprec._policy.dtypes import F32
from autoprec._rewrites.driver import Driver


class _Thread(threading.local):
    binding: AutocastTrace | None = None


_thread = _Thread()


class AutocastTrace(_jax.Interceptor):
    """Intercepts the ops of one region. Regions nested directly in it share its table and tape."""

    def __init__(self, site: Site) -> None:
        outer = _jax.current_trace()
        nested = isinstance(outer, AutocastTrace)
        super().__init__(outer.parent_trace if nested else outer)
        self.table: Table = outer.table if nested else Table()
        self.stopped: Table = outer.stopped if nested else Table()  # See `_jax.without_tangents`.
        staging = _jax.is_staging(self.parent_trace)
        self.driver: Driver = outer.driver if nested else Driver(_reenter, staging=staging)
        self.outermost = not nested
        # The block whose `shard_map` or custom rule is calling the code that this one sees.
        self._caller: AutocastTrace | None = outer._caller if nested else _thread.binding
        self.region = site.region
        self._site = site
        self._depth = len(_jax.name_stack())

    def site(self) -> Site:
        """Returns where an op bound now would stand."""
        return self._site.descend(_jax.name_stack().stack[self._depth :])

    def intercept(self, primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
        misses.saw_op()
        site = self.site()
        staged = None
        as_written = site.handled or site.region.policy is None
        if primitive.name == _jax.CUSTOM_JVP and self.driver.staging and not as_written:
            # The tape takes a jaxpr rather than a closure.
            staged = _jax.stage_custom_jvp(list(map(jax.typeof, args)), params)
        with self.below():
            stops = primitive.name == "stop_gradient" and args[0] in self.stopped
            args = list(map(self._closed_over, args)) if self._caller else args
            operands = [(self.stopped if stops else self.table).find(arg) for arg in args]
            if as_written:
                self.driver.hand_over(operands)
                with jax.named_scope(site.handled or marks.DISABLED):
                    return primitive.bind(*map(self.latest, args), **params)
            if staged is None:
                results = self.driver.apply(Op(primitive, params, operands, site))
            else:
                results = self.driver.run_jaxpr(staged, operands, site, self._constant)
                _jax.forget_jvp_result(params)
            with jax.named_scope(marks.RESTORE):
                arrays = [self.publish(value, site) for value in results]
        return arrays if primitive.multiple_results else arrays[0]

    def publish(self, value: Value, site: Site) -> Any:
        """Returns the array that the program sees, and remembers what lies behind it."""
        array = self.driver.heads.shown(value).visible()
        if not isinstance(array, jax.Array):
            return _jax.as_array(array)
        wider = value.dtype in NARROW and value.stored_dtype == F32
        narrows = value.past.activation and site.policy.activation_dtype in NARROW
        if self.driver.staging and _jax.is_tracer(array):
            self.table.add(array, value, keep=True)
            if (primal := _jax.without_tangents(array)) is not array and _jax.is_tracer(primal):
                self.stopped.add(primal, value, keep=True)
        elif wider or narrows or value.past.exact or value.past.spectrum or value.past.solved:
            self.table.add(array, value, keep=wider or (narrows and array is not value.data))
        return array

    def latest(self, leaf: Any) -> Any:
        """Returns the copy of an array that replaced it, if one has. Call it `below`."""
        value = self.table.find(leaf) if _jax.is_tracer(leaf) else None
        heads = self.driver.heads
        if value is not None and (value in self.driver.tape.redone or value in heads.touched):
            array = heads.shown(value).visible()
            self.table.add(array, value, keep=True)
            return array
        return leaf

    def _closed_over(self, array: Any) -> Any:
        """Returns the latest copy of an array from a calling block, which now cannot change."""
        caller = self._caller
        if caller is None or array in self.table or not caller.driver.staging:
            return array
        if array not in caller.table:
            return caller._closed_over(array)
        caller.driver.hand_over([caller.table.find(array)])
        return caller.latest(array)

    def _constant(self, array: Any, aval: Any) -> Value:
        array = self._closed_over(array)
        return self.table.find(array) if array in self.table else Value(array, aval)

    @contextlib.contextmanager
    def below(self) -> Iterator[None]:
        """Runs its body under the parent trace."""
        # Without leaving the region, a jit that runs down here would fill the cache entry that
        # the same jit up there looks for, and so bypass this trace from then on.
        caller, _thread.binding = _thread.binding, self
        try:
            with set_current_trace(self.parent_trace), CURRENT(None):
                yield
        finally:
            _thread.binding = caller


@contextlib.contextmanager
def entered(site: Site) -> Iterator[AutocastTrace]:
    """Runs its body under the site's policy."""
    trace = AutocastTrace(site)
    try:
        with CURRENT(site.region), set_current_trace(trace):
            yield trace
    finally:
        if trace.outermost:  # JAX's caches can keep a trace alive, but must not keep its tracers.
            trace.table.clear()
            trace.stopped.clear()
            trace.driver.forget()


def _reenter(
    fn: Callable[..., Any], site: Site, boundary: tuple[Sequence[Any], list[Any]] | None
) -> Callable[..., Any]:
    """See `calls.Reenter`. A backward rule may run long after its block has closed."""

    def under_policy(*args: Any, **kwargs: Any) -> Any:
        with entered(site):
            return fn(*args, **kwargs)

    def with_wide_boundary(*args: Any) -> list[Any]:
        assert boundary is not None
        avals, declared = boundary
        with entered(site) as trace:
            with trace.below(), jax.named_scope(marks.RESTORE):
                args = tuple(
                    trace.publish(Value(arg, jax.typeof(arg).update(dtype=aval.dtype)), site)
                    if dtype_of(aval) in NARROW
                    else arg
                    for arg, aval in zip(args, [*avals, *avals], strict=False)  # And tangents.
                )
            results = [trace.table.find(result) for result in fn(*args)]
            if not declared:
                declared.extend(value.aval for value in results)
            with trace.below(), jax.named_scope(marks.RESTORE):
                return [v.read(F32) if v.dtype in NARROW else v.visible() for v in results]

    return under_policy if boundary is None else with_wide_boundary
