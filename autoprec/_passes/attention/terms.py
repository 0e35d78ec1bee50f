"""The arrays that scale, bias or mask the scores, each traced back to its smallest form."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from autoprec import _jax
from autoprec._facts import layouts, links
from autoprec._facts.layouts import Axis, Layout
from autoprec._jax import Array, Atom, Eqn, Literal
from autoprec._passes.attention.roles import Roles, Side
from autoprec._policy import safety
from autoprec._policy.dtypes import CASTABLE, F32

MASKED = -1e4  # The mildest number that models use to hide a key. Its weight is exactly 0.


class Term(NamedTuple):
    """An array that meets the scores or the weights.

    Attributes:
        kind: A `"factor"` multiplies and a `"bias"` is added. Where they hide a key, a `"mask"`
            puts `number` in place of its score, and an `"added mask"` adds it.
        atom: The array.
        layout: Its layout.
        number: A factor's power, a bias's multiple, or a mask's number.
        shows: The value of a mask where a key is visible.
    """

    kind: str
    atom: Atom
    layout: Layout
    number: float
    shows: bool = True

    def hides(self, values: Array) -> jax.Array:
        """Returns where these values of a mask or a bias hide a key."""
        return self.offset(values) <= MASKED if self.kind == "bias" else values != self.shows

    def offset(self, values: Array) -> jax.Array:
        """Returns what they make of a score of 0, in float32."""
        number = self.number if self.number >= float(jnp.finfo(F32).min) else -np.inf
        if self.kind == "bias":
            return values.astype(F32) * number
        return jnp.where(self.hides(values), F32.type(number), 0)


def of(
    roles: Roles, kind: str, atom: Atom, layout: Layout, number: float, shows: bool = True
) -> Term:
    """Returns the term for an operand of a pointwise op, before any broadcast."""
    while True:
        layout = _held(atom, layout)
        maker = _maker(roles, atom)
        if maker is None or maker.primitive.name != "broadcast_in_dim":
            return Term(kind, atom, layout, number, shows)
        layout = tuple(layout[d] for d in maker.params["broadcast_dimensions"])
        atom = maker.invars[0]


def of_bias(roles: Roles, atom: Atom, layout: Layout, number: float) -> list[Term]:
    """Returns an added array as its parts, such as a padding mask and a bias that all share."""
    whole = of(roles, "bias", atom, layout, number)
    maker, layout = _before_moves(roles, whole.atom, whole.layout)
    name = maker and maker.primitive.name
    if name == "select_n" and maker.invars[0].aval.dtype == np.bool_:
        for shows in (False, True):
            fill, shown = (maker.invars[1 + case] for case in (not shows, shows))
            if (hidden := (value(roles, fill, layout) or 0) * number) <= MASKED:
                mask = of(roles, "added mask", maker.invars[0], layout, hidden, shows)
                is_zero = value(roles, shown, layout) == 0
                return [mask] if is_zero else [*of_bias(roles, shown, layout, number), mask]
    if name in ("add", "sub"):
        signs = number, number if name == "add" else -number
        parts = [of_bias(roles, x, layout, n) for x, n in zip(maker.invars, signs, strict=True)]
        # A part that is the same for all keys may be there to cancel the other.
        terms = [term for part in parts for term in part]
        if all(Side(roles, x.atom, x.layout).varying.intersection(roles.keys) for x in terms):
            return terms
    return [whole]


def value(roles: Roles, atom: Atom, layout: Layout) -> float | None:
    """Returns an operand's value, if that is one constant."""
    _, atom, layout, *_ = of(roles, "", atom, layout, 0)

    def is_cast(eqn: Eqn) -> bool:
        casts = eqn.primitive.name in ("convert_element_type", "pvary")
        return casts and eqn.outvars[0].aval.dtype in CASTABLE

    atom = _jax.origin(roles.makers, atom, is_cast)
    if isinstance(atom, Literal) and not layout:
        return float(atom.val)
    if not roles.constant(atom) or (operand := Side(roles, atom, layout)).varying:
        return None
    return float(_jax.evaluate_now(lambda: operand(None, (), {})))


def _maker(roles: Roles, atom: Atom) -> Any:
    return None if isinstance(atom, Literal) else roles.makers.get(atom)


def _held(atom: Atom, layout: Layout) -> Layout:
    return tuple(dim if n > 1 else () for n, dim in zip(atom.aval.shape, layout, strict=False))


def _before_moves(roles: Roles, atom: Atom, layout: Any) -> tuple[Any, Layout]:
    """Returns the op that makes a value, leaving out moves and casts that hide no other key."""
    while maker := _maker(roles, atom):
        before = maker.invars[0] if len(maker.invars) == 1 else None
        if before is None or before.aval.dtype not in CASTABLE:
            break
        if maker.primitive.name == "reshape":
            moved: Any = layouts.reshaped(layout, before.aval.shape)
            if maker.params["dimensions"] or (moved and isinstance(moved[0], Axis)):
                break
        elif safety.has(maker, safety.RESHAPES | safety.LABEL) or _keeps_range(maker):
            moved = tuple(() if d is None else layout[d] for d in links.links(maker).operands[0])
        else:
            break
        atom, layout = before, moved
    return maker, layout


def _keeps_range(eqn: Eqn) -> bool:
    """Returns whether an op is a cast that can round no number."""
    before, after = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    return safety.kind_of(eqn) == safety.CAST and after in (before, F32)
