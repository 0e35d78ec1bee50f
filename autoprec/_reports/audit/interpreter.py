"""Runs a jaxpr one op at a time, so that every value inside jit, scan and the rest can be seen.

Nothing is fused, so each value is rounded exactly as its type says. Each distinct op compiles once,
and then serves every layer and every policy that a search tries.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autoprec import _jax
from autoprec._jax import Eqn
from autoprec._policy import safety
from autoprec._reports.place import Place
from autoprec._reports.visits import TOP


class Interpreter:
    """Runs control flow in Python, and hands each other equation to `apply`."""

    def apply(self, eqn: Eqn, place: Place, args: list[Any]) -> list[Any]:
        """Returns the results of one op. Subclasses watch it, or change it."""
        return _jax.bind(eqn, args)

    def run(self, program: Any, args: Sequence[Any], place: Place = TOP) -> list[Any]:
        """Returns the results of a jaxpr, closed or not."""
        return _jax.evaluate(program, args, lambda eqn, xs: self._step(eqn, place.enter(eqn), xs))

    def _step(self, eqn: Eqn, place: Place, args: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if safety.lookup(name).kind != safety.CALL:
            return self.apply(eqn, place, args)
        if name in ("scan", "while", "cond", "shard_map"):
            return getattr(self, f"_{name}")(eqn, place, args)
        return self.run(_jax.called(eqn), args, place)

    def _scan(self, eqn: Eqn, place: Place, args: list[Any]) -> list[Any]:
        [body] = _jax.entered(eqn)
        consts, carry, xs = body.split(args)
        length = eqn.params["length"]
        if length == 0:
            return self.apply(eqn, place, args)
        ys: list[Any] = [None] * length
        for i in reversed(range(length)) if eqn.params["reverse"] else range(length):
            x = [_take(stacked, i) for stacked in xs]
            results = self.run(body.jaxpr, [*consts, *carry, *x], place.at(i))
            carry, ys[i] = results[: len(carry)], results[len(carry) :]
        return [*carry, *(jnp.stack(y) for y in zip(*ys, strict=True))]

    def _while(self, eqn: Eqn, place: Place, args: list[Any]) -> list[Any]:
        body, test = _jax.entered(eqn)
        (consts, carry, _), bounds, i = body.split(args), test.split(args)[0], 0
        while True:
            (going,) = self.run(test.jaxpr, [*bounds, *carry], place.at(i))
            flags = _jax.to_numpy(going)
            if not flags.any():
                return carry
            new = self.run(body.jaxpr, [*consts, *carry], place.at(i))
            if not flags.all():  # Under vmap or shard_map, some have finished.
                new = [_where(going, a, b) for a, b in zip(new, carry, strict=True)]
            carry, i = new, i + 1

    def _cond(self, eqn: Eqn, place: Place, args: list[Any]) -> list[Any]:
        branches = _jax.entered(eqn)
        first, *others = np.unique(_jax.to_numpy(args[0]))
        results = self.run(branches[first].jaxpr, args[1:], place)
        for index in others:  # Under shard_map, devices may disagree.
            other = self.run(branches[index].jaxpr, args[1:], place)
            results = [_where(args[0] == index, a, b) for a, b in zip(other, results, strict=True)]
        return results

    def _shard_map(self, eqn: Eqn, place: Place, args: list[Any]) -> list[Any]:
        def run(shards: list[Any], _: None) -> tuple[list[Any], None]:
            return self.run(_jax.called(eqn), shards, place), None

        return list(_jax.rebind(eqn, [run], args)[0])


@jax.jit
def _take(stacked: jax.Array, index: int) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(stacked, index, keepdims=False)


def _where(flags: Any, a: Any, b: Any) -> jax.Array:
    """Like `jnp.where`, with `flags` along the leading axes."""
    return jnp.where(jnp.expand_dims(flags, range(jnp.ndim(flags), jnp.ndim(a))), a, b)
