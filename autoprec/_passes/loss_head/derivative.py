"""Gives a chunked head derivatives that never hold its logits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from autoprec import _jax
from autoprec._cast.region import CURRENT
from autoprec._cast.values import standing_in_once
from autoprec._jax import Array, Aval, Primitive, Some
from autoprec._passes.loss_head.loops import Loops
from autoprec._policy.dtypes import F32


def differentiable(loops: Loops, means: Sequence[int], plain: bool) -> Callable[..., list[Any]]:
    """Returns the function that runs the loops, with derivatives that never hold the logits."""
    avals, count = loops.avals, len(loops.avals)

    def deferred(fn: Callable[..., Any], avals: Sequence[Aval], **rules: Any) -> _jax.Deferred:
        """A block cannot know which results will be read, and each would take a loop to trace."""

        def outside(*arrays: Array) -> Any:
            with CURRENT(None):  # It may be lowered in a block, whose jits are not ours to trace.
                return fn(*arrays)

        return _jax.Deferred("loss_head", outside, avals, maps_rules=False, **rules)

    def again(*arrays: Array) -> list[Any]:
        """Takes what the chunks kept too, so that only their derivatives need another loop."""
        arrays, kept = arrays[: -len(loops.kept_avals)], arrays[-len(loops.kept_avals) :]
        made = loops.chunks(*arrays)
        return loops.finish(list(map(standing_in_once, kept, made)), arrays)

    def jvp(arrays: Sequence[Array], dots: Some) -> tuple[list[Array], Some]:
        moved = loops.moved(list(dots))
        if not loops.has_moved_rows(moved):  # A frozen head, with what another gave in its tail.
            kept = (loops.chunks if plain else deferred(loops.chunks, loops.kept_avals))(*arrays)
            out, found = _jax.pushed(lambda *xs: loops.finish(kept, xs), arrays, dots)
            return out, {i: found[i] for i, x in enumerate(loops.wanted) if x in moved}
        types = [jax.typeof(arrays[i]).to_ct_aval() for i in dots]
        # Under shard_map, a gradient that is summed over devices cannot wait for their cotangents.
        fused = [i for i in means if all(aval.mat == avals[i].mat for aval in types)]
        forward = functools.partial(loops.with_gradients, fused, list(dots))
        made = [*avals, *loops.kept_avals, *types * len(fused)]
        found = (forward if plain else deferred(forward, made))(*arrays)
        split = count + len(loops.kept_avals)
        operands, grads = [*arrays, *found[count:split]], iter(found[split:])
        if plain:
            tangents = _jax.pushed(again, operands, dots)[1]
        else:
            tangents = deferred(again, avals).tangents(operands, dots)
        for index in fused:
            tangents[index] = _inner_product([next(grads) for _ in dots], list(dots.values()))
        # Otherwise a rule that closes over a `stop_gradient` would be taken to need its gradient.
        return found[:count], {i: tangents[i] for i, x in enumerate(loops.wanted) if x in moved}

    def rule(xs: Sequence[Array], dots: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        out, moved = jvp(xs, _jax.nonzero(dots))
        return out, _jax.swapped(list(map(_jax.no_tangent, out)), moved)

    function = jax.custom_jvp(loops.values)
    function.defjvp(rule, symbolic_zeros=True)
    return function if plain else deferred(loops.values, avals, jvp=jvp)


@jax.jit
def _inner_product(grads: Sequence[Array], dots: Sequence[Array]) -> Array:
    total = sum(jnp.sum(g * x, dtype=F32) for g, x in zip(grads, dots, strict=True))
    return _guard_p.bind(total, jnp.all(jnp.array([(g == 0).all() for g in grads])))


def _guard_transpose(cotangent: Array, _: Any, unmoved: Array) -> list[Array]:
    """A total of no rows, divided by their count, has a cotangent of NaN and a gradient of 0."""
    return [jnp.where(unmoved & ~jnp.isfinite(cotangent), 0, cotangent), None]


_guard_p = Primitive("autoprec_guard")  # Returns a tangent, and is told whether it is always 0.
_guard_p.def_impl(lambda x, _: x)
_guard_p.def_abstract_eval(lambda x, _: x)
ad.deflinear2(_guard_p, _guard_transpose)
ad.defjvp(_guard_p, lambda dot, _, unmoved: _guard_p.bind(dot, unmoved), None)
batching.defbroadcasting(_guard_p)
mlir.register_lowering(_guard_p, lambda _, x, unmoved: [x])
