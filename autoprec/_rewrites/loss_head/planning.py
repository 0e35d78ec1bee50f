"""The rewrite itself: from the window behind a head's values to their replacement."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from autoprec import _jax
from autoprec._cast.region import CURRENT
from autoprec._formats.matmul import Matmul
from autoprec._formats.quantized import is_delayed
from autoprec._policy.dtypes import F32, FP16
from autoprec._rewrites import axes
from autoprec._rewrites.layouts import axes_of
from autoprec._rewrites.loss_head import cuts, spellings
from autoprec._rewrites.loss_head.passes import Passes
from autoprec._rewrites.rewrite import Declined, Replacement
from autoprec._rewrites.tape import ACROSS_DEVICES
from autoprec._rewrites.window import Window


@_jax.cache
def plan(window: Window, count: int) -> Replacement | Declined:
    """Returns the replacement for a window whose results all derive from one head's logits.

    The first `count` results are small. The others are as large as the logits, and in place of
    each the replacement gives its arg-max over the last axis, or None.
    """
    if not axes.has_static_shapes(window.jaxpr):
        return Declined("its shapes are symbolic or empty")
    window = window.with_jaxpr(spellings.with_batched_gathers(window.jaxpr))
    while sliced := spellings.with_rows_sliced_first(window.jaxpr, _heads(window)[0].outvars[0]):
        window = window.with_jaxpr(sliced)
    jaxpr: Any = window.jaxpr
    dots = _heads(window)
    wanted, whole = jaxpr.outvars[:count], jaxpr.outvars[count:]
    decided = {dot: window.matmul(dot) for dot in dots}
    cut = cuts.choose(jaxpr, dots[0], wanted, weight_side(decided[dots[0]][0]))
    if isinstance(cut, str):
        return Declined(cut)

    def bind(eqn: JaxprEqn, *arrays: Any, **changed: Any) -> list[Any]:
        return window.bind(eqn, *arrays, wide=eqn in decided, **changed)

    dtypes = {dot: (f.operand_dtype, m.reduce_dtype) for dot, (m, f, _) in decided.items() if f}
    guessed = [x for x in whole if x in cut.inside and cut.axis not in axes_of(cut.layouts[x][-1:])]
    passes = Passes(jaxpr, cut, wanted, guessed, bind, dtypes)
    if not set(dots).isdisjoint(passes.unchunked):
        return Declined("an op on its logits, or that op's derivative rule, mixes their rows")

    # Reports and delayed scaling read the program before it is lowered, so it must be plain.
    delayed = any(is_delayed(format) for _, format, _ in decided.values())
    plain = delayed or window.op(dots[0], ()).site.region.report is not None
    floats = {x for x, _ in dtypes.values()} | {v.aval.dtype for e in jaxpr.eqns for v in e.outvars}
    affine = cut.affine()
    means = [i for i, var in enumerate(wanted) if var in affine and not var.aval.shape]
    how = "the gradient of a sum or a mean comes from the same pass"
    if (
        FP16 in floats
        or delayed
        or not means
        or ACROSS_DEVICES & {e.primitive.name for e in jaxpr.eqns}
    ):
        why = ", where the loss scale is known" * (FP16 in floats)
        means, how = [], f"the backward pass makes each chunk's logits again{why}"
    run = _differentiable(passes, means, plain)

    def replacement(*arrays: Any) -> list[Any]:
        results = run(*arrays)
        found = dict(zip(guessed, results[count:], strict=True))
        return [*results[:count], *map(found.get, whole)]

    rows = -(-cut.rows // cut.count)
    return Replacement(replacement, f"{cut.count} chunks of {rows} rows, float32 logits; {how}")


def weight_side(matmul: Matmul) -> int:
    """Returns the operand that is more likely the weight."""
    return int(matmul.activations != (False, True))


def _heads(window: Window) -> list[JaxprEqn]:
    """Returns the dots that make logits. All results derive from the first; others are teachers."""
    jaxpr = window.jaxpr
    dots = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "dot_general"]
    dots = [dot for dot in dots if not any(e in dots for e in _jax.needed(jaxpr.eqns, dot.invars))]
    return sorted(
        dots, key=lambda e: not all(e in _jax.needed(jaxpr.eqns, [x]) for x in jaxpr.outvars)
    )


def _differentiable(passes: Passes, means: Sequence[int], plain: bool) -> Callable[..., list[Any]]:
    """Returns the function that runs the passes, with derivatives that never hold the logits."""
    avals, count = passes.avals, len(passes.avals)

    def call(fn: Callable[..., Any], avals: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        return fn(*arrays) if plain else _jax.deferred(_outside_blocks(fn), avals, arrays)

    def again(*arrays: Any) -> list[Any]:
        """Takes what the chunks kept too, so that only their derivatives need another loop."""
        arrays, kept = arrays[: -len(passes.kept_avals)], arrays[-len(passes.kept_avals) :]
        made = passes.chunks(*arrays)
        return passes.finish([*map(_known, made, kept), *made[len(kept) :]], arrays)

    def jvp(arrays: Sequence[Any], dots: dict[int, Any]) -> tuple[list[Any], list[Any]]:
        types = [jax.typeof(arrays[i]).to_ct_aval() for i in dots]
        # Under shard_map, a gradient that is summed over devices cannot wait for their cotangents.
        fused = [i for i in means if all(aval.mat == avals[i].mat for aval in types)]
        forward = functools.partial(passes.with_gradients, fused, list(dots))
        found = call(forward, [*avals, *passes.kept_avals, *types * len(fused)], arrays)
        split = count + len(passes.kept_avals)
        operands, grads = [*arrays, *found[count:split]], iter(found[split:])
        if plain:
            tangents = _jax.pushed(again, operands, dots)[1]
        else:
            tangents = _jax.deferred_tangents(_outside_blocks(again), avals, operands, dots)
        for index in fused:
            tangents[index] = _inner_product([next(grads) for _ in dots], list(dots.values()))
        return found[:count], tangents

    if not plain:
        return lambda *xs: _jax.deferred(_outside_blocks(passes.values), avals, xs, jvp)
    function = jax.custom_jvp(passes.values)
    function.defjvp(
        lambda xs, dots: jvp(xs, {i: x for i, x in enumerate(dots) if type(x) is not SymbolicZero}),
        symbolic_zeros=True,
    )
    return function


@jax.custom_jvp
def _known(value: Any, copy: Any) -> Any:
    """Returns `copy` with the tangent of `value`, which is then never computed."""
    return copy


_known.defjvp(lambda xs, dots: (xs[1], dots[0]))


def _outside_blocks(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A program may be lowered inside a block, whose traces of jits are not ours to fill."""

    def outside(*arrays: Any) -> Any:
        with CURRENT(None):
            return fn(*arrays)

    return outside


@jax.jit
def _inner_product(grads: Sequence[Any], dots: Sequence[Any]) -> Any:
    return sum(jnp.sum(g * x, dtype=F32) for g, x in zip(grads, dots, strict=True))
