"""How a loss depends on the rows of its batch, and so whether it can be taken in parts.

The loss is traced twice, on the batch and on one of twice the rows. A dimension holds rows if it
doubles, and a literal that doubles is the batch's size. So no op needs a rule for its axes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from autoprec import _jax
from autoprec._facts import mixing
from autoprec._jax import AnyJaxpr, Atom, Eqn, Path, Var, is_inexact, size_of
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

    @property
    def is_a_mean_by_feature(self) -> bool:
        return not self.degree and size_of(self.var.aval) > 1


class Share(NamedTuple):
    """What one value takes from the batch.

    Attributes:
        learned: Whether it depends on a parameter.
        data: Whether it depends on the batch's values.
        total: Whether it has no rows, and derives from a reduction over them.
        degree: The power of the batch's size with which it grows. None fits any, as zero does.
        place: What it knows of the rows' places in the batch; see `mixing`.
        bent: For a total that is no sum over the rows any more, the op that made it so.
        statistic: The op in which a learned mean met the rows again, until a layer follows.
        counts: Those that it derives from, less any that only normalise a layer's input.
        flaw: Why the parts of the batch would give another value.
    """

    learned: bool = False
    data: bool = False
    total: bool = False
    degree: float | None = 0
    place: int = 0
    bent: str = ""
    statistic: str = ""
    counts: frozenset[Count] = frozenset()
    flaw: str = ""

    @property
    def is_count(self) -> bool:
        return self.total and not self.learned


class UnlikeError(Exception):
    """The two traces have other ops."""


class Rows(_jax.Walker[Share]):
    """Follows the `rows` of a batch that is to be dealt into `parts`.

    Attributes:
        twins: For each op, by its path, the one of the doubled batch.
        constants: For each constant, its values in the two traces.
        local: The counts that normalise a layer's input, which stay each part's own.
    """

    def __init__(self, jaxpr: AnyJaxpr, doubled: AnyJaxpr, rows: int, parts: int) -> None:
        self._rows, self._parts = rows, parts
        self.local: set[Count] = set()
        self.twins: dict[Path, Eqn] = {}
        self._pair(jaxpr, doubled, ())
        (ops, consts), (_, others) = map(_jax.split_closed, (jaxpr, doubled))
        if len(consts) != len(others):
            raise UnlikeError
        self.constants = dict(zip(ops.constvars, zip(consts, others, strict=True), strict=True))

    def _pair(self, one: AnyJaxpr, other: AnyJaxpr, path: Path) -> None:
        outlines = ([(x.primitive, len(x.invars)) for x in each.eqns] for each in (one, other))
        if next(outlines) != next(outlines):
            raise UnlikeError
        for eqn, twin in zip(one.eqns, other.eqns, strict=True):
            self.twins[*path, eqn] = twin
            for body, its in zip(_jax.entered(eqn), _jax.entered(twin), strict=True):
                self._pair(body.jaxpr, its.jaxpr, (*path, eqn))

    def constant(self, atom: Atom, path: Path) -> Share:
        if isinstance(atom, Var):
            return _constant(*self.constants.get(atom, (None, None)))
        return Share(degree=0 if np.any(np.isfinite(atom.val) & (atom.val != 0)) else None)

    def join(self, one: Share, other: Share) -> Share:
        return _joined([one, other])._replace(place=max(one.place, other.place))

    def apply(self, eqn: Eqn, operands: list[Share], path: Path) -> Sequence[Share]:
        op = mixing.Twins(eqn, twin := self.twins[*path, eqn])
        operands = [
            x if isinstance(atom, Var) or x.degree is None else _constant(atom.val, other.val)
            for x, atom, other in zip(operands, eqn.invars, twin.invars, strict=True)
        ]
        is_call = safety.kind_of(eqn) == safety.CALL
        if is_call and not path:
            operands = _with_counts_taken(eqn, operands, path)
        if is_call and (through := self.call(eqn, operands, path)):
            over_rows = eqn.params.get("length") != twin.params.get("length")
            return _after_row_scan(eqn, through[0], operands) if over_rows else through[0]
        if eqn.primitive.name == "ragged_dot_general":  # Its sizes only say where each row goes.
            operands[2] = Share(flaw=operands[2].flaw)
        given, has_rows, learned = op.given, any(op.made), any(x.learned for x in operands)
        only_adds = eqn.primitive.name in ("add", "sub") and not any(x.bent for x in operands)
        if has_rows or (learned and not only_adds):
            operands = _with_counts_taken(eqn, operands, path)
        share = _after(eqn, operands, given, has_rows)
        if has_rows and not any(x.total for x in operands) and _is_layer(eqn, operands, given):
            local = {x for x in share.counts if share.statistic or x.is_a_mean_by_feature}
            share = share._replace(statistic="", counts=share.counts - local)
            self.local |= local
        places = [x.place for x in operands]
        place = mixing.place(op, places, self._rows, data=share.data) if has_rows else 0
        flaw = mixing.flaw(op, places, place, self._rows, self._parts, share.data)
        flaw = share.flaw or (flaw and f"its {_name(eqn)} {flaw}")
        return [share._replace(place=place, flaw=flaw)] * len(eqn.outvars)


def _constant(value: Any, doubled: Any) -> Share:
    """Returns the share of a literal or a constant, given its values in the two traces."""
    if value is doubled or not is_plain_array(value):
        return Share()
    value, doubled = np.asarray(value, float), np.asarray(doubled, float)
    if np.array_equal(value, doubled, equal_nan=True):
        return Share()
    if np.ptp(value) == 0:
        ratio = abs(doubled.flat[0] / value.flat[0]) if value.flat[0] else 1
        return Share(degree=round(math.log2(ratio or 1), 4))
    dims = [i for i, (a, b) in enumerate(zip(value.shape, doubled.shape, strict=True)) if a != b]
    if dims:
        return Share(place=mixing.place_of_constant(value, dims[0]))
    return Share(total=True, bent="constant")  # Such as the batch's shape.


def is_plain_array(value: Any) -> bool:
    """Returns whether a constant is at hand, is small and holds numbers."""
    is_number = not jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.extended)
    return is_number and not _jax.is_tracer(value) and np.size(value) <= 2**22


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
        share, flaw = share._replace(total=True, bent=_name(eqn)), ""
    share = share._replace(degree=0 if is_index else degree)
    totals = [i for i, x in enumerate(operands) if x.total]
    if totals and (not _is_linear(eqn, totals) or not agree):
        share = share._replace(bent=share.bent or _name(eqn))
    if has_rows:
        if any(operands[i].degree for i in totals):
            flaw = "gives each row a sum over all of them"
        statistic = _name(eqn) if totals else share.statistic
        share = share._replace(total=False, bent="", statistic=statistic)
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
