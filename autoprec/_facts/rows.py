"""How a loss depends on the rows of its batch, and so whether it can be taken in parts.

The loss is traced twice, on the batch and on one of twice the rows. A dimension holds rows if it
doubles, and a literal that doubles is the batch's size. So no op needs a rule for its axes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autoprec import _jax
from autoprec._jax import AnyJaxpr, Atom, Eqn, Literal, Path, Var, is_inexact, size_of
from autoprec._policy import safety

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2, "cbrt": 1 / 3}
_SCALES = ("mul", "div", "dot_general", "conv_general_dilated", "ragged_dot_general")
_ADDS = ("reduce_sum", "reduce_window_sum", "scatter-add", *_SCALES)
_KEEPS = safety.SUMS | safety.UPDATES | safety.LABEL | safety.GATHERS | safety.RUNNING_TOTAL
_TESTS_FOR_NAN = ("is_finite", "eq", "ne")


class Count(NamedTuple):
    """A total that rests on no parameter, so that it can be taken over the whole batch first."""

    var: Var
    degree: float
    flaw: str  # Why no other value can be put in its place.


class Share(NamedTuple):
    """What one value takes from the batch.

    Attributes:
        learned: Whether it depends on a parameter.
        data: Whether it depends on the batch's values.
        total: Whether it has no rows, and derives from a reduction over them.
        degree: The power of the batch's size with which it grows. None fits any, as zero does.
        position: Whether it holds the numbers of the rows.
        bent: For a total that is no sum over the rows any more, the op that made it so.
        statistic: The op in which a learned mean met the rows again, until a layer follows.
        counts: Those that it derives from, less any that only normalise a layer's input.
        flaw: Why the parts of the batch would give another value.
    """

    learned: bool = False
    data: bool = False
    total: bool = False
    degree: float | None = 0
    position: bool = False
    bent: str = ""
    statistic: str = ""
    counts: frozenset[Count] = frozenset()
    flaw: str = ""

    @property
    def is_count(self) -> bool:
        return self.total and self.data and not self.learned


class UnlikeError(Exception):
    """The two traces have other ops."""


class Rows(_jax.Walker[Share]):
    """Follows the `rows` of a batch that is to be dealt into `parts`.

    Attributes:
        twins: For each op, by its path, the one of the doubled batch.
        local: The counts that normalise a layer's input, which stay each part's own.
    """

    def __init__(self, jaxpr: AnyJaxpr, doubled: AnyJaxpr, rows: int, parts: int) -> None:
        self._rows, self._parts = rows, parts
        self.local: set[Count] = set()
        self.twins: dict[Path, Eqn] = {}
        self._pair(jaxpr, doubled, ())

    def _pair(self, one: AnyJaxpr, other: AnyJaxpr, path: Path) -> None:
        outlines = ([(x.primitive, len(x.invars)) for x in each.eqns] for each in (one, other))
        if next(outlines) != next(outlines):
            raise UnlikeError
        for eqn, twin in zip(one.eqns, other.eqns, strict=True):
            self.twins[*path, eqn] = twin
            for body, its in zip(_jax.entered(eqn), _jax.entered(twin), strict=True):
                self._pair(body.jaxpr, its.jaxpr, (*path, eqn))

    def constant(self, atom: Atom, path: Path) -> Share:
        fits_any = isinstance(atom, Literal) and not np.any(np.isfinite(atom.val) & (atom.val != 0))
        return Share(degree=None if fits_any else 0)

    def join(self, one: Share, other: Share) -> Share:
        return _joined([one, other])._replace(position=one.position or other.position)

    def apply(self, eqn: Eqn, operands: list[Share], path: Path) -> Sequence[Share]:
        twin = self.twins[*path, eqn]
        pairs = zip(eqn.invars, twin.invars, strict=True)
        operands = [_sized(x, *pair) for x, pair in zip(operands, pairs, strict=True)]
        given = [row_dims(*pair) for pair in zip(eqn.invars, twin.invars, strict=True)]
        made = [row_dims(*pair) for pair in zip(eqn.outvars, twin.outvars, strict=True)]
        is_call = safety.kind_of(eqn) == safety.CALL
        if is_call and not path:
            operands = _with_counts_taken(eqn, operands, path)
        if is_call and (through := self.call(eqn, operands, path)):
            over_rows = eqn.params.get("length") != twin.params.get("length")
            return _after_row_scan(eqn, through[0], operands) if over_rows else through[0]
        has_rows, learned = any(made), any(x.learned for x in operands)
        only_adds = eqn.primitive.name in ("add", "sub") and not any(x.bent for x in operands)
        if has_rows or (learned and not only_adds):
            operands = _with_counts_taken(eqn, operands, path)
        share = _after(eqn, operands, given, has_rows)
        if has_rows and not any(x.total for x in operands) and _is_layer(eqn, operands, given):
            local = {x for x in share.counts if share.statistic or not x.degree}
            share = share._replace(statistic="", counts=share.counts - local)
            self.local |= local
        if not share.flaw and (flaw := self._mixing(eqn, twin, operands, given, made)):
            share = share._replace(flaw=f"its {_name(eqn)} {flaw}")
        return [share] * len(eqn.outvars)

    def _mixing(self, eqn: Eqn, twin: Eqn, operands: Sequence[Share], given: Any, made: Any) -> str:
        """Returns how an op takes one row of its result from several, or nothing."""
        name, params, dims = eqn.primitive.name, eqn.params, given[0] if given else ()
        for var, other, own in zip(eqn.outvars, twin.outvars, made, strict=True):
            if len(own) > 1 or size_of(other.aval) == 4 * size_of(var.aval) > 0:
                return "compares each row with every other"
            for size, twice in ((var.aval.shape[i], other.aval.shape[i]) for i in own):
                if twice != 2 * size or size % self._parts:
                    return "picks rows by their place in the batch"
        along: Any = [params[x] for x in ("axis", "dimension") if x in params]
        if name == "rev":
            along = params["dimensions"]
        elif name == "slice":
            along = [i for i, stride in enumerate(params["strides"] or ()) if stride != 1]
        elif name == "gather" and not operands[1].position:
            along = params["dimension_numbers"].start_index_map
        elif not safety.has(eqn, safety.RUNNING_TOTAL | safety.SELECTS):
            along = ()
        if any(made) and not {*dims}.isdisjoint(along):
            return "works along the rows"
        if name == "reshape" and dims and made[0]:
            old, new = (
                math.prod(x.aval.shape[: own[0] + 1])
                for x, own in ((eqn.invars[0], dims), (eqn.outvars[0], made[0]))
            )
            if new % old and new % self._rows:
                return "groups neighbouring rows"
        counts = name == "iota" and params["dimension"] in made[0]
        counts = counts or (name == "convert_element_type" and operands[0].position)
        return "uses the number of a row" * (counts and is_inexact(eqn.outvars[0].aval))


def row_dims(atom: Atom, twin: Atom) -> tuple[int, ...]:
    """Returns the dimensions of a value that hold rows."""
    shapes = (getattr(x.aval, "shape", ()) for x in (atom, twin))
    return tuple(i for i, (a, b) in enumerate(zip(*shapes, strict=False)) if a != b)


def _sized(share: Share, atom: Atom, twin: Atom) -> Share:
    """Returns an operand's share, with the degree of a literal that changes with the batch."""
    if not isinstance(atom, Literal) or share.degree is None or np.all(atom.val == twin.val):
        return share
    degree = math.log2(abs(float(np.max(twin.val)) / float(np.max(atom.val))) or math.inf)
    return Share(degree=round(degree, 4))


def _with_counts_taken(eqn: Eqn, operands: Sequence[Share], path: Path) -> list[Share]:
    """Returns the operands as they are once each count among them is the whole batch's."""
    taken = list(operands)
    for i, (atom, x) in enumerate(zip(eqn.invars, operands, strict=True)):
        if x.is_count and not x.flaw:
            flaw = f"it divides by a count of rows inside a {_name(path[0])}" if path else ""
            if x.degree and not is_inexact(atom.aval):
                flaw = f"its {_name(eqn)} reads a count of rows as an integer"
            count = Count(atom, x.degree or 0, flaw)
            taken[i] = Share(degree=count.degree, counts=x.counts | {count})
    return taken


def _is_layer(eqn: Eqn, operands: Sequence[Share], given: Any) -> bool:
    """Returns whether an op applies an array of parameters, as follows a BatchNorm."""
    each = zip(eqn.invars, operands, given, strict=True)
    return any(x.learned and not dims and size_of(atom.aval) > 1 for atom, x, dims in each)


def _joined(shares: Sequence[Share]) -> Share:
    degrees = [x.degree for x in shares if x.degree is not None]
    return Share(
        any(x.learned for x in shares),
        any(x.data for x in shares),
        any(x.total for x in shares),
        max(degrees, key=abs, default=None),
        bent=max((x.bent for x in shares), default=""),
        statistic=max((x.statistic for x in shares), default=""),
        counts=frozenset[Count]().union(*(x.counts for x in shares)),
        flaw=max((x.flaw for x in shares), default=""),
    )


def _after(eqn: Eqn, operands: Sequence[Share], given: Any, has_rows: bool) -> Share:
    """Returns the share of the result of a primitive."""
    name, share = eqn.primitive.name, _joined(operands)
    if name in _TESTS_FOR_NAN and share.total and share.learned:
        return Share()
    degree, agree = _degree(eqn, operands)
    is_index = has_rows and not any(is_inexact(var.aval) for var in eqn.outvars)
    flaw = "" if agree or is_index else "depends on the size of the batch"
    if flaw and not has_rows and not share.learned:  # As in `maximum(count, 1)`, or `rows - 1`.
        share, flaw = share._replace(data=True, total=True, bent=_name(eqn)), ""
    share = share._replace(degree=0 if is_index else degree)
    totals = [i for i, x in enumerate(operands) if x.total]
    if totals and (not _is_linear(eqn, totals) or not agree):
        share = share._replace(bent=share.bent or _name(eqn))
    if has_rows:
        if any(operands[i].degree for i in totals):
            flaw = "gives each row a sum over all of them"
        moves = safety.kind_of(eqn) in (safety.MOVE, safety.REPEAT, safety.CAST)
        keeps = (moves and name != "gather") or name == "select_n"
        share = share._replace(
            total=False,
            bent="",
            statistic=_name(eqn) if totals else share.statistic,
            position=name == "iota" or (keeps and any(x.position for x in operands)),
        )
    elif any(given) and name in _ADDS:
        share = share._replace(total=True, degree=(share.degree or 0) + 1)
    elif any(given):
        share = share._replace(total=True, bent=_name(eqn))
        flaw = "picks one row among all" * share.learned
    return share._replace(flaw=share.flaw or (flaw and f"its {_name(eqn)} {flaw}"))


def _degree(eqn: Eqn, operands: Sequence[Share]) -> tuple[float | None, bool]:
    """Returns the degree of an op's result, and whether it truly has one."""
    name = eqn.primitive.name
    degrees: list[Any] = [x.degree for x in operands]
    if name in _SCALES or name in _POWERS or name == "integer_pow":
        if None in degrees[:2]:
            return None, True
        if name not in _SCALES:
            return round(degrees[0] * eqn.params.get("y", _POWERS.get(name)), 4), True
        return round(degrees[0] + degrees[1] * (-1 if name == "div" else 1), 4), True
    kind = eqn.outvars[0].aval.dtype if eqn.outvars and _jax.dtype_of(eqn.outvars[0].aval) else None
    pairs = zip(eqn.invars, degrees, strict=True)
    values = {x for atom, x in pairs if x is not None and _is_value(eqn, atom, kind)}
    if _is_linear(eqn, [0]) or name == "select_n" or safety.has(eqn, safety.PICKS):
        return max(values, key=abs, default=None), len(values) <= 1
    return 0, len(values) <= 1 if safety.has(eqn, safety.COMPARES) else not any(values)


def _is_value(eqn: Eqn, atom: Atom, result: Any) -> bool:
    """Returns whether an operand is neither an index nor a condition."""
    indexes = eqn.primitive.name == "select_n" or safety.has(eqn, safety.TAKES | safety.UPDATES)
    return not indexes or _jax.dtype_of(atom.aval) == result


def _is_linear(eqn: Eqn, moving: Sequence[int]) -> bool:
    """Returns whether an op is linear in these operands together."""
    name = eqn.primitive.name
    if name in _SCALES:
        return len(moving) == 1 and (name != "div" or moving[0] == 0)
    if name == "select_n":
        return 0 not in moving
    keeps = safety.has(eqn, _KEEPS) and not name.endswith(("prod", "exp", "max", "min"))
    return keeps or safety.kind_of(eqn) in safety.LINEAR_KINDS


def _after_row_scan(eqn: Eqn, results: list[Share], operands: Sequence[Share]) -> list[Share]:
    """Returns the shares of a scan over the rows, whose carries may only add them up."""
    [entered], flaw = _jax.entered(eqn), ""
    body = _jax.split_closed(_jax.inlined(entered.jaxpr))[0]
    makers, results = _jax.makers(body), list(results)

    def uncast(atom: Atom) -> Atom:
        return _jax.origin(makers, atom, lambda x: safety.kind_of(x) == safety.CAST)

    for i, carry in enumerate(body.invars[n] for n in entered.carries):
        add = makers.get(total) if isinstance(total := uncast(body.outvars[i]), Var) else None
        adds = add and add.primitive.name == "add" and carry in map(uncast, add.invars)
        later = _jax.downstream(body.eqns, [carry])
        reads = _jax.variables([*body.outvars, *(add.invars if add else ())])
        if adds and sum(x in later for x in reads) == 2:  # One term, and the total itself.
            results[i] = results[i]._replace(total=True, degree=(results[i].degree or 0) + 1)
        elif results[i].data:
            flaw = f"its {_name(eqn)} carries a value from one row to the next"
    if any(x.total for x in operands) and not flaw:
        flaw = f"its {_name(eqn)} gives each row a sum over all of them"
    return [x._replace(flaw=x.flaw or flaw) for x in results]


def _name(eqn: Eqn) -> str:
    line = _jax.user_line(eqn) if eqn.source_info.traceback else ""
    return f"{eqn.primitive.name} at {line}" if line else eqn.primitive.name
