"""Binds an op once its dtype is decided, and records it in its chain."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive

from autoprec import _jax
from autoprec._cast import callees, chains, decisions, recompute
from autoprec._cast.marks import Mark
from autoprec._cast.region import Site
from autoprec._cast.values import CASTABLE, NARROW, Deferred, Value
from autoprec._policy import safety
from autoprec._policy.dtypes import F32


class Request(NamedTuple):
    """An op that the program wants to run, where it stands, and the decision made for it."""

    primitive: Primitive
    params: dict[str, Any]
    operands: Sequence[Value]
    site: Site
    mark: Mark

    def result_avals(self) -> list[Any]:
        """Returns the declared types of its results."""
        return _jax.result_avals(self.primitive, self.params, [v.aval for v in self.operands])


class Emitter:
    """Emits ops under the trace that is current when its methods are called.

    Attributes:
        staging: Whether that trace builds a program, so that dead code costs nothing.
        deferring: Whether a chain's ops are only recorded until something reads them.
    """

    def __init__(self, *, staging: bool, deferring: bool = False) -> None:
        self.staging = staging
        self.deferring = deferring

    def recomputes(self, site: Site) -> bool:
        """Returns whether the backward pass should recompute the chains at this site."""
        free = self.staging and not site.differentiated and not site.checkpointed
        return free and site.policy.recompute

    def tracks(self, site: Site) -> bool:
        """Returns whether anything will use the record of how a value was made."""
        narrow = site.policy.activation_dtype in NARROW and not site.differentiated
        return narrow or self.recomputes(site)

    def is_unobserved(self, site: Site) -> bool:
        """Returns whether a chain's first copy is likely dead code, which no report will read."""
        return self.recomputes(site) and site.region.report is None

    def settle(
        self, value: Value, site: Site, dtype: np.dtype | None = None, *, narrow: bool = False
    ) -> Value:
        """Returns `value` for a consumer that ends its chain. See `recompute.settle`."""
        if value.step is None:
            return value
        return recompute.settle(
            value,
            value.dtype if dtype is None else dtype,
            checkpoint=self.recomputes(site) and site.policy.compute != "f32",
            activation_dtype=site.policy.activation_dtype if narrow else F32,
            labelled=site.region.report is not None,
        )

    def emit(
        self,
        request: Request,
        kind: str,
        dtype: np.dtype | None = None,
        declared: Sequence[Any] | None = None,
        callee: callees.Callee | None = None,
    ) -> list[Value]:
        """Returns the op's results.

        Args:
            request: The op.
            kind: Its kind on the safety list, which says whether it extends or ends a chain.
            dtype: The dtype in which it reads its floats; None to run it as written.
            declared: The types of its results, which are required if `dtype` is given.
            callee: What it runs, if it is a call in a chain.
        """
        primitive, params, operands, site, mark = request
        chained = kind in safety.CHEAP_KINDS or kind == safety.CALL
        recorded = chained and self.tracks(site) and any(v.dtype in CASTABLE for v in operands)
        dtypes = tuple(
            dtype if dtype is not None and value.dtype in CASTABLE else value.dtype
            for value in operands
        )
        inputs = operands
        if not chained:
            inputs = [self.settle(v, site, d) for v, d in zip(operands, dtypes, strict=True)]

        def read(value: Value) -> Any:
            if dtype is None or value.dtype not in CASTABLE:
                return value.visible()
            return value.read(dtype)

        def bind() -> Any:
            with jax.named_scope(mark):
                arrays = list(map(read, inputs))
                if callee and callee.key and dtype is None and self.is_unobserved(site):
                    return callees.call(callees.Bound(callee, primitive, params), *arrays)
                return primitive.bind(*arrays, **params)

        results: list[Value]
        if self.deferring and recorded and not primitive.multiple_results:
            [aval] = declared or request.result_avals()
            results = [Deferred(bind, aval) if aval.dtype == F32 else Value(bind(), aval)]
        else:
            out = bind() if primitive.multiple_results else [bind()]
            results = [Value(data, declared[i] if declared else None) for i, data in enumerate(out)]
        decisions.inherit(results, operands, kind)
        if recorded:
            info = _jax.source_info(traceback=site.region.report is not None)
            op = chains.Op(primitive, params, operands, dtypes, kind, mark, info, callee)
            self._record(op, results, site)
        return results

    def _record(self, op: chains.Op, results: Sequence[Value], site: Site) -> None:
        chains.extend(op, results)
        wide = site.policy.activation_dtype == F32
        for result in results:
            if chains.should_end(result) or (wide and chains.extends_stream(result)):
                self.deferring = False  # What follows must start from the settled copy.
                result.data = self.settle(result, site, result.stored_dtype).data
                result.step, result.shared, result.settled = None, None, {}
