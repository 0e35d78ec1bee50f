"""Runs a jaxpr with its delayed FP8 matmuls scaled from history, and notes their maxima."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from autoprec import _jax
from autoprec._delayed.origins import Delayed, Steps
from autoprec._formats.operands import widen
from autoprec._jax import AnyJaxpr, Eqn

# By layer and role: one number, or one for each scanned layer.
Maxima: TypeAlias = dict[tuple[str, str], jax.Array]
Result: TypeAlias = tuple[Sequence[Any], Maxima]


@dataclasses.dataclass(frozen=True)
class Replay:
    """An interpreter that threads the maxima seen so far through control flow.

    Attributes:
        past: The largest magnitudes in the history.
        may_be_empty: Whether any of those may be 0, so that current maxima must stand by.
        seen_forward: The entries that a forward matmul notes, which backward ones need not.
        iteration: The index in each enclosing scan.
    """

    past: Maxima
    may_be_empty: bool
    seen_forward: frozenset[tuple[str, str]]
    iteration: tuple[jax.Array, ...] = ()

    def run(self, jaxpr: AnyJaxpr, steps: Steps, args: Sequence[Any]) -> Result:
        """Returns the results of `jaxpr`, and the maxima over every use and every device."""
        axes = jax.sharding.get_abstract_mesh().manual_axes
        nothing = {entry: jnp.zeros(x.shape, x.dtype) for entry, x in self.past.items()}
        return self._on_devices(axes, jaxpr, steps, args, nothing)

    def _on_devices(
        self,
        axes: tuple[Any, ...],
        jaxpr: AnyJaxpr,
        steps: Steps,
        args: Sequence[Any],
        seen: Maxima,
    ) -> Result:
        if not axes:
            return self._jaxpr(jaxpr, steps, args, seen)
        # Each device notes its own maxima, and a loop's carry must say so from the start.
        results, seen = self._jaxpr(jaxpr, steps, args, lax.pcast(seen, axes, to="varying"))
        return results, lax.pmax(seen, axes)

    def _jaxpr(
        self, closed: AnyJaxpr, steps: Steps, args: Sequence[Any], seen: Maxima, *index: jax.Array
    ) -> Result:
        """Runs a program. That of a scan is given the `index` of its row."""
        remaining = iter(steps)
        inner = dataclasses.replace(self, iteration=(*self.iteration, *index))

        def apply(eqn: Eqn, operands: Sequence[Any]) -> Sequence[Any]:
            nonlocal seen
            if not (step := next(remaining, None)):
                return _jax.bind(eqn, operands)
            if isinstance(step, Delayed):
                results, seen = inner._matmul(step, operands, seen)
            else:
                results, seen = inner._call(eqn, step, operands, seen)
            return results

        return _jax.evaluate(closed, args, apply), seen

    def _matmul(self, matmul: Delayed, operands: Sequence[Any], seen: Maxima) -> Result:
        layer = tuple(self.iteration[depth] for depth in matmul.loops)
        past, seen = {}, dict(seen)
        for side, entry in matmul.entries().items():
            past[side] = self.past[entry][layer]
            if not matmul.rule.is_backward or entry not in self.seen_forward:
                maximum = jnp.max(jnp.abs(widen(operands[side])), initial=0)
                # Not every scatter or collective keeps a NaN.
                maximum = jnp.where(jnp.isnan(maximum), jnp.inf, maximum)
                seen[entry] = seen[entry].at[layer].max(maximum)
        return [matmul.rule.with_history(operands, past, self.may_be_empty)], seen

    def _call(self, eqn: Eqn, steps: list[Steps], args: Sequence[Any], seen: Maxima) -> Result:
        name, jaxprs = eqn.primitive.name, [body.jaxpr for body in _jax.to_run(eqn)]
        pairs = zip(jaxprs, [*steps, []], strict=False)  # A loop's test is last, and has none.
        runs = [functools.partial(self._jaxpr, *pair) for pair in pairs]

        def on_shards(args: Sequence[Any], state: Any) -> Result:
            seen, past, iteration = state
            inner = dataclasses.replace(self, past=past, iteration=iteration)
            return inner._on_devices(tuple(_jax.mapped_axes(eqn)), jaxprs[0], steps[0], args, seen)

        if name == "shard_map":
            return _jax.rebind(eqn, [on_shards], args, (seen, self.past, self.iteration))
        if name in ("scan", "while", "cond"):
            return _jax.rebind(eqn, runs, args, seen)
        if name == _jax.JIT and not _jax.is_plain_jit(eqn.primitive, eqn.params):
            ins, outs = _jax.jit_shardings(eqn)
            placed = jax.jit(runs[0], in_shardings=(ins, None), out_shardings=(outs, None))
            return placed(list(args), seen)
        # Any other call is inlined. Derivatives have been taken, so their rules are not needed.
        if eqn.params.get("differentiated") and eqn.params["prevent_cse"]:
            args = lax.optimization_barrier(args)  # Or XLA would undo jax.checkpoint.
        return runs[0](args, seen)
