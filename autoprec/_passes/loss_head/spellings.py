"""The ways to shift rows and to pick a label's logit, in forms that keep rows apart."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._facts import axes, links
from autoprec._facts.expansions import SMALL
from autoprec._facts.layouts import Span, shape_of
from autoprec._jax import AnyJaxpr, Array, Atom, Eqn, Literal, Var

_PASS_ON = ("convert_element_type", "pvary")


def with_rows_sliced_first(jaxpr: AnyJaxpr, logits: Any) -> Any:
    """Returns the jaxpr with `(x @ w)[:, :-1]` as `x[:, :-1] @ w`, or None if it has no such op."""
    slices = [e for e in jaxpr.eqns if e.primitive.name == "slice" and not e.params["strides"]]
    slices = [eqn for eqn in slices if eqn.invars[0].aval.size * SMALL > logits.aval.size]
    for eqn in slices:
        if len(slices) > 1 and eqn.outvars[0].aval.size * SMALL <= logits.aval.size:
            continue  # A loop over the positions would get a matmul for each.
        before = _jax.needed(jaxpr.eqns, eqn.invars)
        flow = axes.follow(jaxpr.replace(eqns=before, outvars=eqn.invars), logits)
        if eqn.invars[0] not in flow.layouts:
            continue
        layout = flow.layouts[eqn.invars[0]]
        dims = zip(layout, eqn.params["start_indices"], eqn.outvars[0].aval.shape, strict=True)
        block = {
            dim[0]: Span(start, size)
            for dim, start, size in dims
            if len(dim) == 1 and size < dim[0].size
        }
        if not block or not all(axis.dim is not None and flow.keeps_apart(axis) for axis in block):
            continue
        plan = axes.Plan(jaxpr, [(eqn.invars[0], layout)], block, flow.layouts)
        if shape_of(layout, block) == eqn.outvars[0].aval.shape and not any(
            var in flow.layouts for var, _ in plan.sources
        ):
            return _replaced(jaxpr, eqn, functools.partial(plan, block=block, bind=_in_place))
    return None


def _in_place(eqn: Eqn, *arrays: Array, **changed: Any) -> list[Any]:
    with _jax.located(eqn.source_info.traceback, eqn.source_info.name_stack):
        return _jax.bind(eqn, arrays, **changed)


def _replaced(jaxpr: AnyJaxpr, old: Eqn, new: Callable[[Sequence[Any]], list[Any]]) -> Any:
    def run(*xs: Array) -> list[Any]:
        once = functools.cache(lambda: new(xs))  # The program may take the same slice twice.

        def apply(eqn: Eqn, args: list[Any]) -> list[Any]:
            same = eqn.primitive is old.primitive and eqn.invars[0] is old.invars[0]
            return once() if same and eqn.params == old.params else _jax.bind(eqn, args)

        return _jax.evaluate(jaxpr, xs, apply)

    return _jax.flat(run, [x.aval for x in jaxpr.invars])


def with_batched_gathers(jaxpr: AnyJaxpr) -> Any:
    """Returns the jaxpr with `x[arange(n), labels]` as `take_along_axis` would bind it."""
    known = _jax.makers(jaxpr)
    eqns = [_batched(e, known) if e.primitive.name == "gather" else e for e in jaxpr.eqns]
    return jaxpr.replace(eqns=_jax.needed(eqns, jaxpr.outvars))


def _batched(eqn: Eqn, known: Mapping[Var, Eqn]) -> Eqn:
    (operand, indices), numbers = eqn.invars, eqn.params["dimension_numbers"]
    maker = known.get(indices) if isinstance(indices, Var) else None
    shape, result = operand.aval.shape, eqn.outvars[0].aval.shape
    if (
        maker is None
        or maker.primitive.name != "concatenate"
        or maker.params["dimension"] != len(result)
        or not len(shape) == len(result) + 1 == len(maker.invars) == len(numbers.start_index_map)
        or numbers.offset_dims
    ):
        return eqn
    columns = dict(zip(numbers.start_index_map, maker.invars, strict=True))
    counted = {dim: _counts_along(column, known) for dim, column in columns.items()}
    rows = {dim: at for dim, at in counted.items() if at is not None and result[at] == shape[dim]}
    for dim, labels in columns.items():
        others = sorted(columns.keys() - {dim})
        if [rows.get(other) for other in others] == list(range(len(result))):
            numbers = lax.GatherDimensionNumbers(
                (), (dim,), (dim,), tuple(others), tuple(range(len(result)))
            )
            changed = {"dimension_numbers": numbers, "indices_are_sorted": False}
            return eqn.replace(invars=[operand, labels], params=eqn.params | changed)
    return eqn


def _counts_along(atom: Atom, known: Mapping[Var, Eqn]) -> int | None:
    """Returns the dimension along which some indices are 0, 1, 2..., if they are an `arange`."""
    eqn = known.get(atom) if isinstance(atom, Var) else None
    if eqn is None or atom.aval.dtype.kind not in "iu" or atom.aval.dtype.itemsize < 4:
        return None
    name = eqn.primitive.name
    if name == "iota":
        return eqn.params["dimension"]
    if name == "broadcast_in_dim":
        dim = _counts_along(eqn.invars[0], known)
        return None if dim is None else links.links(eqn).operands[0][dim]
    if name == "select_n" and isinstance(eqn.invars[0], Var) and (test := known.get(eqn.invars[0])):
        # Indexing wraps negative indices around, of which there are none.
        wraps = test.primitive.name == "lt" and test.invars[0] is eqn.invars[1]
        wraps = wraps and _is_zero(test.invars[1], known)
        return _counts_along(eqn.invars[1], known) if wraps else None
    return _counts_along(eqn.invars[0], known) if name in _PASS_ON else None


def _is_zero(atom: Atom, known: Mapping[Var, Eqn]) -> bool:
    atom = _jax.origin(known, atom, lambda eqn: eqn.primitive.name in _PASS_ON)
    return isinstance(atom, Literal) and not np.any(atom.val)


def picks_one_a_row(eqn: Eqn) -> bool:
    """Returns whether an op is a gather of one float from each row, in the order of the rows."""
    if eqn.primitive.name != "gather":
        return False
    numbers, (operand, _) = eqn.params["dimension_numbers"], eqn.invars
    if len(numbers.start_index_map) != 1 or numbers.collapsed_slice_dims != numbers.start_index_map:
        return False
    length, rows = operand.aval.shape[numbers.start_index_map[0]], eqn.outvars[0].aval.size
    return (
        jnp.issubdtype(operand.aval.dtype, jnp.floating)
        and length > 1
        # An axis of length 1, as in a batch of one sequence, is sliced and not batched.
        and math.prod(operand.aval.shape[dim] for dim in numbers.operand_batching_dims) == rows
        and eqn.invars[1].aval.size == rows == operand.aval.size // length
        and all(
            list(dims) == sorted(dims)
            for dims in (numbers.operand_batching_dims, numbers.start_indices_batching_dims)
        )
    )


def picking(bind: axes.Bind, logits: Collection[Var]) -> axes.Bind:
    """Returns `bind`, but with each label's logit picked in a way that XLA fuses with a softmax.

    A gather's derivative is a scatter into zeros as large as the logits, so it becomes a mask. And
    it moves ahead of any shift of whole rows, as in `log_softmax`, which saves a pass over them.
    """
    shifts: dict[int, tuple[Any, Eqn, Sequence[Any]]] = {}

    def picked(array: Array, indices: Any, dim: int) -> Any:
        if id(array) in shifts:
            _, eqn, (before, shift) = shifts[id(array)]
            if (
                np.ndim(shift) == array.ndim
                and shift.shape[dim] == 1
                and before.shape == array.shape
            ):
                return bind(eqn, picked(before, indices, dim), shift)[0]
        return _masked(dim, array.astype(jnp.promote_types(array.dtype, np.float32)), indices)

    def bound(eqn: Eqn, *arrays: Array, **changed: Any) -> list[Any]:
        if not picks_one_a_row(eqn) or eqn.invars[0] not in logits:
            results = bind(eqn, *arrays, **changed)
            if eqn.primitive.name in ("add", "sub") and np.ndim(arrays[0]):
                shifts[id(results[0])] = results[0], eqn, arrays
            return results
        (operand, indices), mode = arrays, eqn.params["mode"]
        numbers, shape = eqn.params["dimension_numbers"], indices.shape[:-1]
        [dim] = numbers.start_index_map
        indices = indices.reshape(*operand.shape[:dim], 1, *operand.shape[dim + 1 :])
        indices = indices if indices.dtype.itemsize >= 4 else indices.astype(np.int32)
        nearest = jnp.clip(indices, 0, operand.shape[dim] - 1)
        found = picked(operand, nearest, dim)
        if mode == lax.GatherScatterMode.FILL_OR_DROP:
            found = jnp.where(indices == nearest, found, eqn.params["fill_value"])
        elif mode != lax.GatherScatterMode.CLIP:  # JAX clips the gather, and drops its gradient.
            found = jnp.where(indices == nearest, found, lax.stop_gradient(found))
        return [jnp.expand_dims(found.reshape(shape), numbers.offset_dims)]

    return bound


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _masked(dim: int, array: Array, indices: Any) -> Any:
    """Returns the element at each index, as a maximum that shares the pass for the row's own."""
    return jnp.where(_positions(dim, array, indices) == indices, array, -np.inf).max(
        dim, keepdims=True
    )


@_masked.defjvp
def _masked_jvp(dim: int, primals: Any, dots: Any) -> tuple[Any, Any]:
    tangents = jnp.where(_positions(dim, *primals) == primals[1], dots[0], 0)
    return _masked(dim, *primals), tangents.sum(dim, keepdims=True)


def _positions(dim: int, array: Array, indices: Any) -> Any:
    sharding = jax.typeof(array).sharding
    return lax.broadcasted_iota(indices.dtype, array.shape, dim, out_sharding=sharding)
