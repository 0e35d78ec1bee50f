"""For each op, which dimensions of its operands become which dimensions of its result."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.sharding import NamedSharding

from autoprec._jax import Eqn
from autoprec._policy import safety

_ELEMENTWISE = safety.ELEMENTWISE | safety.LABEL | safety.ACROSS
_ELEMENTWISE_KINDS = (safety.POINTWISE, safety.SUM, safety.LINEAR, safety.CAST)


class Links(NamedTuple):
    """How one op treats dimensions.

    Attributes:
        operands: For each dimension of each operand, the dimension of the results that it becomes.
            A negative number if the op reduces over it, the same for those reduced together. None
            if the op broadcasts it, or needs all of it.
        fresh: The dimensions of the results that the op makes up, in any size.
    """

    operands: list[list[int | None]]
    fresh: Sequence[int] = ()


def links(eqn: Eqn) -> Links:
    """Returns an op's links. One that we don't know has none, nor has a reshape or a call."""
    entry = safety.lookup(eqn.primitive.name)
    if eqn.primitive.name in _OWN_RULES:
        return _OWN_RULES[eqn.primitive.name](eqn)
    if entry.kind == safety.REDUCTION or entry.traits & safety.ARGMAX:
        return _removing(lambda params: params["axes"], reduces=True)(eqn)
    if entry.traits & safety.ALONG:
        axis = eqn.params["axis" if "axis" in eqn.params else "dimension"]
        return _along(lambda _, dim: dim == axis)(eqn)
    if entry.traits & safety.RESIZES:
        return _along(_changes_size)(eqn)
    elementwise = entry.traits & _ELEMENTWISE or entry.kind in _ELEMENTWISE_KINDS
    if elementwise and "window_dimensions" not in eqn.params and len(eqn.outvars) == 1:
        shape = _shape(eqn.outvars[0])
        return Links(
            [_kept(x, range(len(shape) - len(_shape(x)), len(shape)), shape) for x in eqn.invars]
        )
    return Links([[None] * len(_shape(x)) for x in eqn.invars])


def resized(eqn: Eqn, operand: Sequence[int], result: Sequence[int]) -> dict[str, Any]:
    """Returns the parameters that change when an op's first operand and result get these shapes."""
    params, changed = eqn.params, dict[str, Any]()
    for name in params.keys() & ("shape", "new_sizes"):
        changed[name] = tuple(result)
    for name in params.keys() & ("limit_indices", "slice_sizes"):
        changed[name] = tuple(map(min, params[name], operand))
    for name, value in params.items():
        if isinstance(value, NamedSharding) and "sharding" in name:
            changed[name] = fitted(value, result)
    return changed


def fitted(sharding: NamedSharding, shape: Sequence[int]) -> NamedSharding:
    """Returns `sharding`, but replicated along each dimension that it does not divide."""

    def divides(entry: Any, size: int) -> bool:
        for name in entry if isinstance(entry, tuple) else (entry,):
            size, rest = divmod(size, sharding.mesh.shape.get(name, 1))
            if rest:
                return False
        return True

    spec = [x if divides(x, size) else None for x, size in zip(sharding.spec, shape, strict=False)]
    return sharding.update(spec=sharding.spec.update(partitions=spec))


def _shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _kept(atom: Any, dims: Sequence[int], shape: Sequence[int]) -> list[int | None]:
    """Links an operand to `dims` of a result, except where it is broadcast."""
    return [
        int(d) if size == shape[d] else None for size, d in zip(_shape(atom), dims, strict=True)
    ]


def _broadcast(eqn: Eqn) -> Links:
    shape = eqn.params["shape"]
    kept = _kept(eqn.invars[0], eqn.params["broadcast_dimensions"], shape)
    return Links([kept], [dim for dim in range(len(shape)) if dim not in kept])


def _transpose(eqn: Eqn) -> Links:
    order = list(eqn.params["permutation"])
    return Links([[order.index(dim) for dim in range(len(order))]])


def _removing(dims: Callable[[Any], Sequence[int]], *, reduces: bool) -> Callable[..., Links]:
    def rule(eqn: Eqn) -> Links:
        rank, gone = len(_shape(eqn.invars[0])), dims(eqn.params)
        left = [dim for dim in range(rank) if dim not in gone]
        return Links(
            [[left.index(d) if d in left else ~d if reduces else None for d in range(rank)]]
        )

    return rule


def _along(touches: Callable[[Eqn, int], Any]) -> Callable[..., Links]:
    """The rule of an op that works along some dimensions, and leaves the others as they are."""

    def rule(eqn: Eqn) -> Links:
        ranks = [len(_shape(x)) for x in eqn.invars]
        if len(_shape(eqn.outvars[0])) != ranks[0]:
            return Links([[None] * rank for rank in ranks])
        return Links([[None if touches(eqn, d) else d for d in range(rank)] for rank in ranks])

    return rule


def _changes_size(eqn: Eqn, dim: int) -> bool:
    return _shape(eqn.invars[0])[dim] != _shape(eqn.outvars[0])[dim]


def _stack(eqn: Eqn) -> Links:
    axis, rank = eqn.params["axis"], len(_shape(eqn.invars[0]))
    return Links([[dim + (dim >= axis) for dim in range(rank)] for _ in eqn.invars])


def _in_place(eqn: Eqn) -> Links:
    """The rule of an op on bits, where each result is made of the operands at the same place."""
    shape = _shape(eqn.outvars[0])
    same = all(_shape(x) == shape for x in eqn.invars)
    return Links([[*range(len(shape))] if same else [None] * len(_shape(x)) for x in eqn.invars])


def _dot(eqn: Eqn) -> Links:
    contracting, batch = eqn.params["dimension_numbers"]
    free = iter(range(len(batch[0]), len(_shape(eqn.outvars[0]))))
    operands: list[list[int | None]] = []
    for atom, summed, shared in zip(eqn.invars, contracting, batch, strict=True):
        known = {dim: ~i for i, dim in enumerate(summed)} | {d: i for i, d in enumerate(shared)}
        operands.append([known[d] if d in known else next(free) for d in range(len(_shape(atom)))])
    return Links(operands)


def _gather(eqn: Eqn) -> Links:
    numbers, shape = eqn.params["dimension_numbers"], _shape(eqn.invars[0])
    batch = [d for d in range(len(_shape(eqn.outvars[0]))) if d not in numbers.offset_dims]
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    known = {dim: batch[other] for dim, other in paired}
    sliced = [d for d in range(len(shape)) if d not in (*numbers.collapsed_slice_dims, *known)]
    for dim, out in zip(sliced, numbers.offset_dims, strict=True):
        if eqn.params["slice_sizes"][dim] == shape[dim] and dim not in numbers.start_index_map:
            known[dim] = int(out)
    return Links([[known.get(dim) for dim in range(len(shape))], [*batch, None]])


_OWN_RULES: dict[str, Callable[[Eqn], Links]] = {
    "bitcast_convert_type": _in_place,
    "threefry2x32": _in_place,
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "gather": _gather,
    "iota": lambda eqn: Links([], range(len(eqn.params["shape"]))),
    "stack": _stack,
    "transpose": _transpose,
    "squeeze": _removing(lambda params: params["dimensions"], reduces=False),
    "unstack": _removing(lambda params: (params["axis"],), reduces=False),
    "pad": _along(lambda eqn, dim: any(eqn.params["padding_config"][dim])),
    "rev": _along(lambda eqn, dim: dim in eqn.params["dimensions"]),
}
