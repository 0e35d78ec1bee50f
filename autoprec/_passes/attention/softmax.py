"""Reads the ops between the two dots as `softmax(scale * scores + biases, masked)`.

Each value computed from the scores gets a role, by what was done to get it. So every way to write a
softmax ends in the same role, and an op that we don't know ends in none.
"""

import dataclasses
import math
from typing import Any, NamedTuple

from autoprec import _jax
from autoprec._facts.layouts import Layout, axes_of
from autoprec._jax import Atom, Eqn, Literal
from autoprec._passes.attention.roles import Roles, Side
from autoprec._policy import safety
from autoprec._policy.dtypes import CASTABLE

MASKED = -1e4  # The mildest number that models use to hide a key. Its weight is exactly 0.
MOVES = safety.LABEL | safety.RESHAPES


class Term(NamedTuple):
    """An array that scales the scores, is added to them, or masks them.

    Attributes:
        kind: `"factor"`, `"bias"` or `"mask"`.
        atom: The array.
        layout: Its layout.
        number: A factor's power, a bias's multiple, or the score that a mask gives a hidden key.
        shows: The value of a mask where a key is visible.
    """

    kind: str
    atom: Atom
    layout: Layout
    number: float
    shows: bool = True


@dataclasses.dataclass(frozen=True)
class Logits:
    """The scores on their way to the softmax.

    Attributes:
        scale: The constant that multiplies them.
        terms: What else was done to them, in order, since any `other` op.
        other: Why no kernel can compute them, and the value that this is true of.
        wild: Whether that op may have hidden keys, or looked across them.
        shifts: What was subtracted from whole rows, which a softmax ignores.
    """

    scale: float = 1.0
    terms: tuple[Term, ...] = ()
    other: tuple[str, Any] = ("", None)
    wild: bool = False
    shifts: tuple[Any, ...] = ()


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
        averages: Whether a row whose masks hide every key is the mean of all the values.
        result: The value that has the result's layout, before any late division by the sum.
    """

    scale: float = 1.0
    terms: tuple[Term, ...] = ()
    obstacle: str = ""
    skips: bool = False
    averages: bool = False
    result: Any = None


def read(roles: Roles) -> Softmax:
    """Returns what the ops between the dots do."""
    if len(roles.keys) > 1:
        return Softmax(obstacle="its keys span several axes")
    reader = _RoleReader(roles)
    for eqn in roles.open.eqns:
        if eqn is not roles.first and any(map(roles.derived, eqn.invars)):
            reader.nodes.update(dict.fromkeys(eqn.outvars, reader.read(eqn)))
    role, logits, tag = reader.nodes[roles.result]
    masks = [term.number for term in logits.terms if term.kind == "mask"] if logits else []
    spread = roles.result.aval.size != roles.second.outvars[0].aval.size
    if role != "result" or roles.flow.mixed or spread:
        return Softmax(obstacle="its weights are not a plain softmax over the keys")
    if not all(fill <= MASKED for fill in masks):
        return Softmax(obstacle=f"it gives masked keys a score above {MASKED:.0f}")
    obstacle = logits.other[0] or ("it has dropout, or changes its weights" * (tag == "changed"))
    shifts = [(shift.role, shift.logits) for shift in logits.shifts]
    averages = (
        tag is None
        and not reader.zeroes
        and len(set(masks)) == 1
        and math.isfinite(masks[0])
        and all(term.kind == "mask" for term in logits.terms[-len(masks) :])
        and shifts == [("max", dataclasses.replace(logits, shifts=()))]
    )
    last = roles.makers[roles.result]
    mixed = (x for x in last.invars if roles.derived(x) and reader.nodes[x].role == "mixed")
    result = next(mixed, roles.result)
    return Softmax(logits.scale, logits.terms, obstacle, not logits.wild, averages, result)


class _RoleReader:
    def __init__(self, roles: Roles) -> None:
        self.roles = roles
        self.zeroes = False  # Whether hidden keys are also set to zero, which shows in a dead row.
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
        per_row = roles.keys[0] not in axes_of(layout)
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
                    return self._selected(node, self._term("mask", sides[0], layout, fill, shows))
            case ("mul", "weights", None) | ("mul", None, "weights") | ("div", "weights", None):
                return node if self.number(sides[0], layout) == 1 else Node(role, logits, "changed")
            case ("add" | "sub", "logits", None) | ("add", None, "logits"):
                term = self._term("bias", sides[0], layout, 1.0 if name == "add" else -1.0)
                return Node(role, dataclasses.replace(logits, terms=(*logits.terms, term)))
            case ("mul" | "div", "logits", None) | ("mul", None, "logits"):
                term = self._term("factor", sides[0], layout, 1.0 if name == "mul" else -1.0)
                if scaled := self._scaled(logits, term, out):
                    return Node(role, scaled)
        if per_row and name != "dot_general":
            return Node("row", tag=out)
        if any(x and x.role not in ("logits", "max", "row") for x in nodes):
            return Node("unknown")
        wild = any(x and (x.role != "logits" or x.logits.wild or x.logits.terms) for x in nodes)
        wild = wild or any(x and x.logits.shifts for x in nodes) or not safety.has(eqn, safety.TAME)
        wild = wild or any(self.number(side, layout) is None for side in sides)
        what = {"tanh": "soft-caps its scores"}.get(name, f"applies {name} to its scores")
        reason = (logits and logits.other[0]) or f"it {what}"
        return Node("logits", Logits(other=(reason, out), wild=wild))

    def _selected(self, node: Node, mask: Term) -> Node:
        role, logits, _ = node
        if role == "logits":
            return Node(role, dataclasses.replace(logits, terms=(*logits.terms, mask)))
        if role not in ("exp", "weights") or mask.number != 0:
            return Node("unknown")
        if any(term._replace(number=0) == mask for term in logits.terms):
            self.zeroes = True
            return node
        return Node(role, logits, "changed") if role == "weights" else Node("unknown")

    def _scaled(self, logits: Logits, term: Term, out: Any) -> Logits | None:
        shifts = (*logits.shifts, Node("scaled", tag=out)) if logits.shifts else ()
        number = self.number(term.atom, term.layout)
        if number is None:
            varying = Side(self.roles, term.atom, term.layout).varying
            if self.roles.keys[0] in varying or any(x.kind != "factor" for x in logits.terms):
                return None
            return dataclasses.replace(logits, terms=(*logits.terms, term), shifts=shifts)
        if not 0 < number < math.inf:
            return None
        number **= term.number
        terms = [
            x if x.kind == "factor" else x._replace(number=x.number * number) for x in logits.terms
        ]
        scale = logits.scale * number
        return dataclasses.replace(logits, scale=scale, terms=tuple(terms), shifts=shifts)

    def _term(
        self, kind: str, atom: Atom, layout: Layout, number: float, shows: bool = True
    ) -> Term:
        """Returns a term for an operand of a pointwise op, before any broadcast."""
        while True:
            layout = tuple(
                dim if n > 1 else () for n, dim in zip(atom.aval.shape, layout, strict=False)
            )
            maker: Any = None if isinstance(atom, Literal) else self.roles.makers.get(atom)
            if maker is None or maker.primitive.name != "broadcast_in_dim":
                return Term(kind, atom, layout, number, shows)
            layout = tuple(layout[d] for d in maker.params["broadcast_dimensions"])
            atom = maker.invars[0]

    def number(self, atom: Atom, layout: Layout) -> float | None:
        """Returns an operand's value, if that is one constant."""
        roles = self.roles
        _, atom, layout, *_ = self._term("", atom, layout, 0)

        def is_cast(eqn: Eqn) -> bool:
            casts = eqn.primitive.name in ("convert_element_type", "pvary")
            return casts and eqn.outvars[0].aval.dtype in CASTABLE

        atom = _jax.origin(roles.makers, atom, is_cast)
        if isinstance(atom, Literal) and not layout:
            return float(atom.val)
        if not roles.constant(atom) or (operand := Side(roles, atom, layout)).varying:
            return None
        return float(_jax.evaluate_now(lambda: operand(None, (), {})))
