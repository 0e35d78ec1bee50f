"""Reads the ops between the two dots as `softmax(scale * scores + biases, masked)`.

Each value computed from the scores gets a role, by what was done to get it. So every way to write a
softmax ends in the same role, and an op that we don't know ends in none.
"""

import dataclasses
import math
from typing import Any, NamedTuple

from autoprec._facts.layouts import Layout, axes_of
from autoprec._jax import Atom, Eqn, Var
from autoprec._passes.attention import terms
from autoprec._passes.attention.roles import Roles, Side
from autoprec._passes.attention.terms import MASKED, Term
from autoprec._policy import safety
from autoprec._policy.dtypes import CASTABLE

_FAR = 1e8
MOVES = safety.LABEL | safety.RESHAPES


@dataclasses.dataclass(frozen=True)
class Logits:
    """The scores on their way to the softmax.

    Attributes:
        scale: The constant that multiplies them.
        terms: What else was done to them, in order, since any `other` op.
        other: Why no kernel can compute them, and the value that this is true of.
        wild: Whether that op may have hidden keys, or looked across them.
        shifts: What was subtracted from whole rows, which a softmax ignores.
        capped: If a `tanh` came before all of that, the constant that multiplied them until then.
    """

    scale: float = 1.0
    terms: tuple[Term, ...] = ()
    other: tuple[str, Any] = ("", None)
    wild: bool = False
    shifts: tuple[Any, ...] = ()
    capped: float | None = None


class Node(NamedTuple):
    """The role of a value, the logits that it is of, and what tells it from its likes."""

    role: str
    logits: Any = None
    tag: Any = None


class Softmax(NamedTuple):
    """What an attention computes.

    Attributes:
        scale: See `Logits`.
        terms: See `Logits`.
        obstacle: Why it is not what `jax.nn.dot_product_attention` computes; empty if it is.
        skips: Whether keys that the terms hide can be left out.
        dead: The result of a row whose scores are all one mask's number: the `"mean"` of the
            values, `"zeros"`, or nothing if only the program's own ops can say.
        capped: See `Logits`.
        gates: The ops that scale whole rows of the weights, as a head mask does, with their arrays.
        statistics: The maximum that each row is shifted by, and the sum that it is divided by, if
            nothing else reduces a row.
        result: The value that has the result's layout, before any late division by the sum.
    """

    scale: float = 1.0
    terms: tuple[Term, ...] = ()
    obstacle: str = ""
    skips: bool = False
    dead: str = ""
    capped: float | None = None
    gates: tuple[tuple[Eqn, Term], ...] = ()
    statistics: tuple[Eqn, ...] = ()
    result: Any = None


def read(roles: Roles) -> Softmax:
    """Returns what the ops between the dots do."""
    reader = _RoleReader(roles)
    for eqn in roles.open.eqns:
        if eqn is not roles.first and any(map(roles.derived, eqn.invars)):
            reader.nodes.update(dict.fromkeys(eqn.outvars, reader.read(eqn)))
    role, logits, tag = reader.nodes[roles.result]
    masks = [term for term in logits.terms if term.kind.endswith("mask")] if logits else []
    spread = roles.result.aval.size != roles.second.outvars[0].aval.size
    if role != "result" or roles.flow.mixed or spread:
        return Softmax(obstacle="its weights are not a plain softmax over the keys")
    if not all(term.number <= MASKED for term in masks):
        return Softmax(obstacle=f"it gives masked keys a score above {MASKED:.0f}")
    obstacle = logits.other[0] or ("it has dropout, or changes its weights" * (tag == "changed"))
    shifts = [(shift.role, shift.logits) for shift in logits.shifts]
    is_shifted = shifts == [("max", dataclasses.replace(logits, shifts=()))]
    dead = "mean" * (tag is None and is_shifted)
    if reader.zeroed:
        replacing = [("weights", x._replace(number=0)) for x in masks if x.kind == "mask"]
        dead = "zeros" * all(mask in reader.zeroed for mask in replacing)
    last = roles.makers[roles.result]
    mixed = (x for x in last.invars if roles.derived(x) and reader.nodes[x].role == "mixed")
    result = next(mixed, roles.result)
    reductions = tuple(x for x in roles.flow.reduced[roles.keys[0]] if x is not roles.second)
    usual = [reader.nodes[x.outvars[0]].role for x in reductions] == ["max", "sum"]
    statistics = reductions * (usual and is_shifted and not logits.wild)
    facts = not logits.wild, dead, logits.capped, tuple(reader.gates), statistics
    return Softmax(logits.scale, logits.terms, obstacle, *facts, result)


class _RoleReader:
    def __init__(self, roles: Roles) -> None:
        self.roles = roles
        # The masks that also set hidden keys to zero, which shows in a row that sees none.
        self.zeroed: list[tuple[str, Term]] = []
        self.clipped = False
        self.gates: list[tuple[Eqn, Term]] = []
        self.nodes = {roles.first.outvars[0]: Node("logits", Logits())}

    def read(self, eqn: Eqn) -> Node:
        roles, name, out = self.roles, eqn.primitive.name, eqn.outvars[0]
        layout = roles.flow.layouts[out]
        nodes = [self.nodes[x] if roles.derived(x) else None for x in eqn.invars]
        sides = [x for x in eqn.invars if not roles.derived(x)]
        node = next(filter(None, nodes))
        role, logits, tag = node
        before = axes_of(roles.flow.layouts[next(filter(roles.derived, eqn.invars))])
        over_keys = set(before) - set(axes_of(layout)) == set(roles.keys)
        per_row = set(roles.keys).isdisjoint(axes_of(layout))
        if not per_row and math.prod(out.aval.shape) != math.prod(a.size for a in roles.axes):
            return Node("unknown")
        if safety.has(eqn, MOVES) or (
            name == "convert_element_type" and out.aval.dtype in CASTABLE
        ):
            return node
        others = [x and x.logits for x in nodes]
        same = others[0] == others[-1]
        match name, *(x and x.role for x in nodes):
            case "reduce_max", "logits" if over_keys:
                return Node("max", logits, out)
            case "stop_gradient", "max":
                return Node("max", logits, out)
            case "max", None, "max" if self.number(sides[0], layout) == -math.inf:
                return node
            case "sub", "logits", "lse" if same:
                return Node("log weights", logits)
            case "sub", "logits", "max" | "row":
                return Node(role, dataclasses.replace(logits, shifts=(*logits.shifts, nodes[1])))
            case "exp", "logits":
                return Node("exp", logits)
            case "exp", "log weights":
                return Node("weights", logits, "by its log")
            case "reduce_sum", "exp" if over_keys:
                return Node("sum", logits)
            case "abs", "sum":
                return node
            case "log", "sum":
                return Node("lse", logits)
            case "add", "lse", "max" | "row" if logits.shifts[-1:] == (nodes[1],):
                return Node("lse", dataclasses.replace(logits, shifts=logits.shifts[:-1]))
            case "add", "max" | "row", "lse" if others[1].shifts[-1:] == (node,):  # type: ignore[union-attr]
                return Node("lse", dataclasses.replace(others[1], shifts=others[1].shifts[:-1]))  # type: ignore[union-attr,type-var]
            case "integer_pow", "sum" if eqn.params["y"] == -1:
                return Node("inverse", logits)
            case "div", None, "sum" if self.number(sides[0], layout) == 1:
                return Node("inverse", logits)
            case ("div", "exp", "sum") | ("mul", "exp", "inverse") | ("mul", "inverse", "exp"):
                return Node("weights" if same else "unknown", logits)
            case (
                ("div", "mixed", "sum") | ("mul", "mixed", "inverse") | ("mul", "inverse", "mixed")
            ):
                return Node("result" if same else "unknown", logits)
            case ("dot_general", _, None) | ("dot_general", None, _) if over_keys:
                return Node({"weights": "result", "exp": "mixed"}.get(role, "unknown"), logits, tag)
            case ("select_n", None, None, _) | ("select_n", None, _, None) if not per_row:
                shows = nodes[2] is not None
                if (fill := self.number(sides[1], layout)) is not None:
                    mask = terms.of(roles, "mask", sides[0], layout, fill, shows)
                    return self._selected(node, mask)
            case ("mul", "weights", None) | ("mul", None, "weights") | ("div", "weights", None):
                power = 1.0 if name == "mul" else -1.0
                return self._gated(eqn, node, terms.of(roles, "factor", sides[0], layout, power))
            case ("add" | "sub", "logits", None) | ("add", None, "logits"):
                parts = terms.of_bias(roles, sides[0], layout, 1.0 if name == "add" else -1.0)
                return Node(role, dataclasses.replace(logits, terms=(*logits.terms, *parts)))
            case ("mul" | "div", "logits", None) | ("mul", None, "logits"):
                term = terms.of(roles, "factor", sides[0], layout, 1.0 if name == "mul" else -1.0)
                if scaled := self._scaled(logits, term, out):
                    return Node(role, scaled)
            case ("max" | "min", "logits", None) | ("max" | "min", None, "logits"):
                # A clip that far out changes no visible score, and hidden ones stay hidden.
                if (self.number(sides[0], layout) or 0) * (1 if name == "min" else -1) >= _FAR:
                    self.clipped = True
                    return node
            case "tanh", "logits" if logits == Logits(logits.scale):
                return Node(role, Logits(capped=logits.scale))
        if per_row and name != "dot_general":
            return Node("row", tag=out)
        if any(x and x.role not in ("logits", "max", "row") for x in nodes):
            return Node("unknown")
        wild = any(x and (x.role != "logits" or x.logits.wild or x.logits.terms) for x in nodes)
        wild = wild or any(x and x.logits.shifts for x in nodes) or not safety.has(eqn, safety.TAME)
        wild = wild or any(self.number(side, layout) is None for side in sides)
        what = {"tanh": "soft-caps its scores after it biases, masks or shifts them"}.get(
            name, f"applies {name} to its scores"
        )
        reason = (logits and logits.other[0]) or f"it {what}"
        return Node("logits", Logits(other=(reason, out), wild=wild))

    def _selected(self, node: Node, mask: Term) -> Node:
        role, logits, _ = node
        if role == "logits":
            return Node(role, dataclasses.replace(logits, terms=(*logits.terms, mask)))
        if role not in ("exp", "weights") or mask.number != 0:
            return Node("unknown")
        hiding = (x._replace(kind="mask", number=0) for x in logits.terms if "mask" in x.kind)
        if mask in hiding and not self.gates:
            self.zeroed.append((role, mask))
            return node
        return Node(role, logits, "changed") if role == "weights" else Node("unknown")

    def _gated(self, eqn: Eqn, weights: Node, term: Term) -> Node:
        cast = self.roles.makers.get(term.atom) if isinstance(term.atom, Var) else None
        finite = all(math.isfinite(x.number) for x in weights.logits.terms)
        if cast and safety.kind_of(cast) == safety.CAST and cast.invars[0].aval.dtype == bool:
            mask = terms.of(self.roles, "mask", cast.invars[0], term.layout, 0)
            if term.number > 0 and finite and self._varies_by_key(term):
                return self._selected(weights, mask)
        if self._varies_by_key(term):
            return weights._replace(tag="changed")
        self.gates.append((eqn, term))
        return weights

    def _varies_by_key(self, term: Term) -> bool:
        return not Side(self.roles, term.atom, term.layout).varying.isdisjoint(self.roles.keys)

    def _scaled(self, logits: Logits, term: Term, out: Any) -> Logits | None:
        if self.clipped:
            return None
        shifts = (*logits.shifts, Node("scaled", tag=out)) if logits.shifts else ()
        number = self.number(term.atom, term.layout)
        if number is None:
            later = logits.capped or any(x.kind != "factor" for x in logits.terms)
            if later or self._varies_by_key(term):
                return None
            return dataclasses.replace(logits, terms=(*logits.terms, term), shifts=shifts)
        if not 0 < number < math.inf:
            return None
        number **= term.number
        scaled = [
            x if x.kind == "factor" else x._replace(number=x.number * number) for x in logits.terms
        ]
        scale = logits.scale * number
        return dataclasses.replace(logits, scale=scale, terms=tuple(scaled), shifts=shifts)

    def number(self, atom: Atom, layout: Layout) -> float | None:
        return terms.value(self.roles, atom, layout)
