"""A trace that hands each op to the caster at once, for eager code and where nothing is rewritten.

It has no tracers and stages nothing, so Python control flow, side effects and eager calls work
as they do without it.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import set_current_trace

from autoprec import _jax
from autoprec._blocks.recent import RECENT
from autoprec._cast import marks, misses
from autoprec._cast.caster import Caster
from autoprec._cast.op import Op
from autoprec._cast.region import CURRENT, Site
from autoprec._cast.values import Table, Value
from autoprec._jax import Params, Primitive
from autoprec._passes import compensation
from autoprec._policy.dtypes import F32, NARROW


class OpByOp(_jax.Interceptor):
    """Intercepts the ops of one block, with those of the blocks and modules inside it."""

    def __init__(self, site: Site, caster: Caster) -> None:
        super().__init__(_jax.current_trace())
        self._site, self._depth = site, len(_jax.name_stack())
        self.caster, self.table = caster, Table()

    def site(self) -> Site:
        """Returns where an op bound now would stand."""
        return self._site.descend(_jax.name_stack().stack[self._depth :])

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        try:
            with RECENT.kept(), CURRENT(self._site.region), set_current_trace(self):
                yield
        finally:  # JAX's caches can keep a trace alive, but must not keep its tracers.
            self.table.clear()

    def intercept(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        misses.saw_op()
        site = self.site()
        with self.below():
            if site.handled:
                with jax.named_scope(site.handled):
                    return primitive.bind(*map(self.latest, args), **params)
            name = _jax.name_of(primitive, params)
            # A derivative's jit has its function's name.
            if sums := name in ("add", "sub") and len(args) == 2 and not site.differentiated:
                self._keep_rounding(name, args)
            op = Op(primitive, params, list(map(self.table.find, args)), site)
            if self.caster.staging:
                arrays = self.publish(self.caster.apply(op))
            else:
                arrays = RECENT.apply(self.caster, op, args, self.publish)
            if sums and arrays and arrays[0].dtype in NARROW:
                refs = [weakref.ref(x if isinstance(x, jax.Array) else self) for x in args]
                self.table.find(arrays[0]).made = name, refs
        return arrays if primitive.multiple_results else arrays[0]

    def _keep_rounding(self, name: str, args: Sequence[Any]) -> None:
        """Lets go of the float32 value of a sum whose rounding this op measures."""
        for total, term in args, args[::-1]:
            first, terms = self.table.find(total).made
            if any(ref() is term for ref in compensation.taken_out(first, name, terms)):
                self.table.add(total, Value(total), keep=False)

    def publish(self, values: Sequence[Value]) -> list[Any]:
        """Returns the arrays that the program sees, and remembers what lies behind them."""
        with jax.named_scope(marks.RESTORE):
            arrays = [value.visible() for value in values]
        for array, value in zip(arrays, values, strict=True):
            wider = value.dtype in NARROW and value.stored_dtype == F32
            if isinstance(array, jax.Array) and (wider or value.past.is_telling):
                self.table.add(array, value, keep=wider)
        return [x if isinstance(x, jax.Array) else _jax.as_array(x) for x in arrays]

    def latest(self, leaf: Any) -> Any:
        """Returns an array, or its copy from a matmul that was widened since. Call it `below`."""
        value = None if self.caster.staging else RECENT.newer(leaf)
        return leaf if value is None else self.publish([value])[0]

    @contextlib.contextmanager
    def below(self) -> Iterator[None]:
        """Runs its body under the parent trace."""
        # Without leaving the region, a jit that runs down here would fill the cache entry that
        # the same jit up there looks for, and so bypass this trace from then on.
        with set_current_trace(self.parent_trace), CURRENT(None):
            yield
