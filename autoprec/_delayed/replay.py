"""Runs a jaxpr with its delayed FP8 matmuls scaled from history, and notes their maxima."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from autoprec import _jax
from autoprec._delayed.origins import Delayed, Steps
from autoprec._formats.operands import widen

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

    def run(self, jaxpr: Any, steps: Steps, args: Sequence[Any]) -> Result:
        """Returns the results of `jaxpr`, and the maxima over every use and every device."""
        axes = jax.sharding.get_abstract_mesh().manual_axes
        nothing = {entry: jnp.zeros(x.shape, x.dtype) for entry, x in self.past.items()}
        results, seen = self._jaxpr(jaxpr, steps, args, _varying(nothing, axes))
        return results, _largest_over(seen, axes)

    def _jaxpr(self, closed: Any, steps: Steps, args: Sequence[Any], seen: Maxima) -> Result:
        remaining = iter(steps)

        def apply(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
            nonlocal seen
            if not (step := next(remaining, None)):
                return _jax.bind(eqn, operands)
            if isinstance(step, Delayed):
                results, seen = self._matmul(step, operands, seen)
            else:
                enter = getattr(self, f"_{eqn.primitive.name}", self._call)
                results, seen = enter(eqn, step, operands, seen)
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

    def _call(
        self, eqn: JaxprEqn, bodies: list[Steps], args: Sequence[Any], seen: Maxima
    ) -> Result:
        """Inlines a call. Derivatives have been taken, so their rules are no longer needed."""
        if eqn.params.get("differentiated") and eqn.params["prevent_cse"]:
            args = lax.optimization_barrier(args)  # Or XLA would undo jax.checkpoint.
        return self._jaxpr(_jax.called(eqn), bodies[0], args, seen)

    def _jit(self, eqn: JaxprEqn, bodies: list[Steps], args: Sequence[Any], seen: Maxima) -> Result:
        def body(args: Sequence[Any], seen: Maxima) -> Result:
            return self._jaxpr(eqn.params["jaxpr"], bodies[0], args, seen)

        if _jax.is_plain_jit(eqn.primitive, eqn.params):
            return body(args, seen)
        ins, outs = (
            ([s if isinstance(s, jax.sharding.Sharding) else None for s in eqn.params[name]], None)
            for name in ("in_shardings", "out_shardings")
        )
        return jax.jit(body, in_shardings=ins, out_shardings=outs)(list(args), seen)

    def _scan(
        self, eqn: JaxprEqn, bodies: list[Steps], args: Sequence[Any], seen: Maxima
    ) -> Result:
        consts, carries = _jax.scan_arity(eqn.params)
        params = eqn.params

        def body(state: Any, slices: Any) -> Any:
            (carry, seen), (xs, index) = state, slices
            inner = dataclasses.replace(self, iteration=(*self.iteration, index))
            out, seen = inner._jaxpr(
                params["jaxpr"], bodies[0], [*args[:consts], *carry, *xs], seen
            )
            return (out[:carries], seen), out[carries:]

        (carry, seen), ys = lax.scan(
            body,
            (list(args[consts : consts + carries]), seen),
            (args[consts + carries :], jnp.arange(params["length"])),
            reverse=params["reverse"],
            unroll=params["unroll"],
        )
        return [*carry, *ys], seen

    def _cond(
        self, eqn: JaxprEqn, bodies: list[Steps], args: Sequence[Any], seen: Maxima
    ) -> Result:
        branches = [
            lambda branch=branch, steps=steps: self._jaxpr(branch, steps, args[1:], seen)
            for branch, steps in zip(eqn.params["branches"], bodies, strict=True)
        ]
        return lax.switch(args[0], branches)

    def _while(
        self, eqn: JaxprEqn, bodies: list[Steps], args: Sequence[Any], seen: Maxima
    ) -> Result:
        params = eqn.params
        split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def goes_on(state: Result) -> Any:
            return self._jaxpr(params["cond_jaxpr"], [], [*args[:split], *state[0]], {})[0][0]

        def body(state: Result) -> Result:
            return self._jaxpr(
                params["body_jaxpr"], bodies[0], [*args[split:end], *state[0]], state[1]
            )

        start: Result = list(args[end:]), seen
        return lax.while_loop(goes_on, body, start)

    def _shard_map(
        self, eqn: JaxprEqn, bodies: list[Steps], args: Sequence[Any], seen: Maxima
    ) -> Result:
        params = eqn.params
        axes = tuple(
            name for name in params["mesh"].axis_names if name in params["newly_manual_axes"]
        )

        def body(args: Any, seen: Maxima, past: Maxima, iteration: Any) -> Result:
            inner = dataclasses.replace(self, past=past, iteration=iteration)
            results, seen = inner._jaxpr(params["jaxpr"], bodies[0], args, _varying(seen, axes))
            return tuple(results), _largest_over(seen, axes)

        whole = PartitionSpec()
        return jax.shard_map(
            body,
            mesh=params["mesh"],
            in_specs=(tuple(params["in_specs"]), whole, whole, whole),
            out_specs=(tuple(params["out_specs"]), whole),
            axis_names=frozenset(axes),
            check_vma=params["check_vma"],
        )(tuple(args), seen, self.past, self.iteration)


def _varying(seen: Maxima, axes: tuple[Any, ...]) -> Maxima:
    """Each device notes its own maxima, and a loop's carry must say so from the start."""
    return lax.pcast(seen, axes, to="varying") if axes else seen


def _largest_over(seen: Maxima, axes: tuple[Any, ...]) -> Maxima:
    return lax.pmax(seen, axes) if axes else seen
