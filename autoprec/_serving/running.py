"""Runs a program that was traced for wide parameters on stored ones.

A stored weight goes through moves, calls and loops as it is, and is widened only for the op that
reads it. Widening it up front would copy a whole stack of scanned layers for each token. A backward
pass widens it again, and so holds no copy either.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from autoprec import _jax
from autoprec._cast import marks
from autoprec._cast.late import unpacking_late
from autoprec._formats.bilinear import Bilinear, sharded_like
from autoprec._formats.dots import arrange
from autoprec._formats.matmul import Matmul
from autoprec._formats.primitive import matmul_p
from autoprec._jax import AnyJaxpr, Array, Eqn
from autoprec._passes.loss_head.planning import is_undecided
from autoprec._policy import safety
from autoprec._policy.dtypes import F32, NARROW
from autoprec._serving.decoding import FewRows
from autoprec._serving.stored import Stored, array, move


def run(jaxpr: AnyJaxpr, *operands: Any) -> list[Any]:
    """Returns a jaxpr's results, as arrays. Any operand may be `Stored`."""
    return list(map(array, _jax.evaluate(jaxpr, operands, _apply)))


def _apply(eqn: Eqn, operands: list[Any]) -> Sequence[Any]:
    name, params = eqn.primitive.name, eqn.params
    weights = [x for x in operands if isinstance(x, Stored)]
    if not weights:
        return _jax.bind(eqn, operands)
    if name == _jax.JIT:
        return _jit(eqn, operands)
    if _jax.can_rebind(eqn):
        return _call(eqn, operands)
    x, *rest = operands
    if name == "convert_element_type" and params["new_dtype"] in (F32, x.rounded):
        if params["sharding"] is None and not params["weak_type"]:
            return [dataclasses.replace(x, dtype=params["new_dtype"])]
    elif safety.has(eqn, safety.TAKES):
        return move(eqn, x, rest)
    with contextlib.ExitStack() as scopes:
        for reason in dict.fromkeys(x.reason for x in weights if x.reason):
            scopes.enter_context(jax.named_scope(marks.note("declined", "weights", reason)))
        if name == "dot_general":
            return _dot(eqn, operands)
        if name == _jax.CUSTOM_JVP:  # Autocast makes such calls itself, so weights enter them.
            function = functools.partial(run, _jax.called(eqn))
            return _derived_as(functools.partial(_widened_twice, _bound, eqn), function, operands)
        if eqn.primitive is matmul_p or safety.kind_of(eqn) == safety.MATMUL:
            return _widened_twice(_bound, eqn, *operands)
        return _bound(eqn, *operands)


def _bound(eqn: Eqn, *operands: Any) -> list[Array]:
    return _jax.bind(eqn, list(map(array, operands)))


def _widened_twice(fn: Callable[..., list[Array]], eqn: Eqn, *operands: Any) -> list[Array]:
    """Returns `fn(eqn, *operands)`, for which a backward pass saves a weight as it is stored."""
    if eqn.effects or all(x.values.dtype in NARROW for x in operands if isinstance(x, Stored)):
        return fn(eqn, *operands)
    leaves, tree = jax.tree.flatten(operands)
    first = next((i for i, x in enumerate(operands) if not isinstance(x, Stored)), 0)
    other = len(jax.tree.leaves(operands[:first]))
    return unpacking_late(lambda *xs: fn(eqn, *jax.tree.unflatten(tree, xs)), leaves, other)


def _derived_as(
    plain: Callable[..., list[Array]], fn: Callable[..., list[Array]], operands: Sequence[Any]
) -> list[Array]:
    """Returns `fn(*operands)`. A derivative takes `plain` in its place."""
    leaves, tree = jax.tree.flatten(list(operands))

    def jvp(xs: Sequence[Array], dots: Sequence[Array]) -> Any:
        return _jax.pushed(lambda *xs: plain(*jax.tree.unflatten(tree, xs)), xs, _jax.nonzero(dots))

    call: Any = jax.custom_jvp(lambda *xs: fn(*jax.tree.unflatten(tree, xs)))
    call.defjvp(jvp, symbolic_zeros=True)
    return call(*leaves)


def _dot(eqn: Eqn, operands: list[Any]) -> list[Array]:
    side, out = int(isinstance(operands[1], Stored)), eqn.outvars[0].aval
    operands[1 - side] = array(operands[1 - side])
    if is_undecided(eqn):  # The block around this call must find a plain dot, to chunk it.
        return _scaled_after(eqn, *operands)
    plain = functools.partial(_widened_twice, _scaled_after, eqn)
    if not (few := FewRows.of(eqn, side, operands[1 - side])):
        return plain(*operands)

    def way(method: Callable[[Array, Stored], Array]) -> Callable[..., list[Array]]:
        return lambda *xs: [method(xs[1 - side], xs[side]).astype(out.dtype)]

    ways = {"cpu": way(few.on_a_cpu)}
    if few.suits_a_gpu(operands[side]):
        ways["cuda"] = way(few.on_a_gpu)
    anywhere = functools.partial(lax.platform_dependent, default=plain, **ways)
    return _derived_as(plain, anywhere, operands)


def _scaled_after(eqn: Eqn, *operands: Any) -> list[Array]:
    """Scales the result. XLA's kernels widen 8 bits as they read them, but take no scales."""
    side, out = int(isinstance(operands[1], Stored)), eqn.outvars[0].aval
    op, w = Bilinear.of(Matmul.of(eqn)), operands[side]
    if w.scales is None or w.packing or out.sharding.spec.unreduced:
        return _bound(eqn, *operands)
    w = w.settled()
    if any(w.scales.shape[i] != 1 for i in op.summed(side)):
        return _bound(eqn, *operands)
    plain = _jax.swapped(operands, {side: w.values.astype(w.dtype)})
    (sums,) = _jax.bind(eqn, plain, preferred_element_type=F32)

    def scale(sums: jax.Array, scales: jax.Array) -> jax.Array:
        return (sums * arrange(scales, op.axes[side], op.axes[2])).astype(out.dtype)

    return [sharded_like(out, scale)(sums, w.scales)]


def _jit(eqn: Eqn, operands: Sequence[Any]) -> list[Any]:
    def placed(x: Any, sharding: Any) -> Any:
        is_free = sharding is None or isinstance(x, Stored)
        return x if is_free else lax.with_sharding_constraint(x, sharding)

    ins, outs = _jax.jit_shardings(eqn)
    results = _jax.evaluate(_jax.called(eqn), list(map(placed, operands, ins)), _apply)
    return list(map(placed, results, outs))


def _call(eqn: Eqn, operands: Sequence[Any]) -> Sequence[Any]:
    """A body returns arrays, so what a loop carries must start as one."""
    bodies, given, inside = _jax.to_run(eqn), list(operands), dict[int, int]()
    carried = {body.operands[i] for body in bodies for i in body.carries}
    stacks = {body.operands[i] for body in bodies for i in body.rows}
    for i, x in enumerate(operands):
        if not isinstance(x, Stored):
            continue
        if i in carried:
            given[i] = array(x)
        elif i in stacks:
            given[i] = _with_rows_first(x)
        elif sizes := _jax.mapped_axes(eqn):
            names = map(jax.tree.leaves, eqn.params["in_specs"][i])
            parts = [math.prod(sizes.get(name, 1) for name in each) for each in names]
            x = x if _has_whole_groups(x, parts) else x.unscaled()
            given[i] = x.settled()
            inside |= {i: x.grouped} if x.packing else {}

    def step(body: _jax.Body, args: Sequence[Any], *_: Any) -> tuple[list[Array], None]:
        shards = {i: args[i].repacked(axis) for i, axis in inside.items()}
        return run(body.jaxpr, *_jax.swapped(args, shards)), None

    return _jax.rebind(eqn, [functools.partial(step, body) for body in bodies], given)[0]


def _with_rows_first(x: Stored) -> Stored:
    if x.pending or (x.packing and x.grouped == 0):
        return x.unscaled()
    if x.packing and x.order[0] == 0:
        return x
    return x.settled().repacked(x.grouped) if x.packing else x.settled()


def _has_whole_groups(x: Stored, parts: Sequence[int]) -> bool:
    """Returns whether no group is cut when a weight's first axes go into so many `parts`."""
    if not x.packing or x.pending:
        return not x.pending
    count = parts[x.grouped] if x.grouped < len(parts) else 1
    return count == 1 or (not x.packing.padding and x.scales.shape[-1] % count == 0)
