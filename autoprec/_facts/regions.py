"""What each value shows of the matmuls before it, and whether it is still in their region."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from autoprec._facts import summaries
from autoprec._jax import Aval, Eqn, Path, size_of
from autoprec._policy import safety, uses

NONE: frozenset[Any] = frozenset()
SUMMED, ROOTED = 1, 2
LOW_RANK, MERGED = 1, 2
_ORIGINS = 4
_JOINS = safety.UPDATES | safety.POWER | safety.SUMS | safety.RUNNING_TOTAL | safety.LABEL


@dataclasses.dataclass(eq=False)
class Product:
    """One matmul.

    Attributes:
        path: The calls around it, and then its own equation.
        layer: How many matmuls lead to it, counting itself.
        sides: The origins of each operand; see `Rounding`.
        reads: The matmuls of its linear region that its operands come from.
        compounded: See `Rounding`.
        is_first: Whether its operands show the rounding of no matmul outside that region.
        is_cosine: Whether both operands have been divided by a norm.
        fed: Whether its result has reached another matmul, or an op that we cannot follow.
    """

    path: Path
    layer: int
    sides: tuple[frozenset[Hashable], ...] = (NONE, NONE)
    reads: frozenset["Product"] = NONE
    compounded: int = 0
    is_first: bool = True
    is_cosine: bool = False
    fed: bool = False

    @property
    def origins(self) -> frozenset[Hashable]:
        return self.sides[0] | self.sides[1]

    @property
    def size(self) -> int:
        return size_of(self.path[-1].outvars[0].aval)

    @property
    def is_gram(self) -> bool:
        """Whether it multiplies an array by itself."""
        return bool(self.sides[0] & self.sides[1])

    @property
    def is_large(self) -> bool:
        return summaries.multiplications(self.path[-1]) > uses.LARGE

    def behind(self) -> list["Product"]:
        """Returns the matmuls of its region that lead to it."""
        found = dict.fromkeys(self.reads)
        for product in (pending := list(found)):
            pending += (new := [x for x in product.reads if x not in found])
            found.update(dict.fromkeys(new))
        return list(found)


class Rounding(NamedTuple):
    """What is known of one value.

    Attributes:
        origins: The arrays that it is an elementwise function, a move or a sum of.
        products: The matmuls that it derives from with none in between, less earlier layers'.
        linear: Those whose region it is in: no norm or nonlinearity lies in between.
        squares: The origins of which it is a power.
        norms: The origins whose second moments it is linear in.
        compounded: How many roundings have been multiplied into it, one after another.
        reduced: `SUMMED` for a sum or a diagonal, and `ROOTED` for the root of one, as in a norm.
        adapter: `LOW_RANK` for a product of two thin weights, and `MERGED` for a weight plus that.
        exponential: Whether it is an exponential, at most moved, masked or scaled since.
        solved: Whether it is in the region of a solve's or a factorisation's result.
        unit: Whether it has been divided by a norm, and at most moved since.
    """

    origins: frozenset[Hashable] = NONE
    products: frozenset[Product] = NONE
    linear: frozenset[Product] = NONE
    squares: frozenset[Hashable] = NONE
    norms: frozenset[Hashable] = NONE
    compounded: int = 0
    reduced: int = 0
    adapter: int = 0
    exponential: bool = False
    solved: bool = False
    unit: bool = False


def new(origin: Hashable, aval: Aval = None) -> Rounding:
    """Returns the fact of an array that is like no other. A scalar counts as a constant."""
    return Rounding(NONE if aval is not None and size_of(aval) == 1 else frozenset((origin,)))


def joined(one: Rounding, other: Rounding) -> Rounding:
    """Returns the fact of a value that may be either."""
    pairs: Any = zip(one, other, strict=True)
    return Rounding._make(a | b if type(a) is frozenset else max(a, b) for a, b in pairs)


def gated(factors: Sequence[Rounding]) -> list[Rounding]:
    """Returns the operands of a product or a selection, less the regions that it ends.

    A factor ends a region if it is a nonlinear function of that, or of a later one, as a gate is.
    """
    bent = [x.products if x.reduced == ROOTED else x.products - x.linear for x in factors]
    if not any(bent):
        return list(factors)
    found = []
    for i, x in enumerate(factors):
        last = max((p.layer for j, some in enumerate(bent) if j != i for p in some), default=0)
        linear = frozenset(p for p in x.linear if p.layer > last and x.reduced != ROOTED)
        goes_on = bool(linear or not x.linear)
        kept = x._replace(compounded=x.compounded * goes_on, solved=x.solved and goes_on)
        found.append(kept._replace(linear=linear))
    return found


def _bent_by_a_term(terms: Sequence[Rounding]) -> list[Rounding]:
    """Returns the terms of a sum, less a region that ends in `h + f(h)`, as in a Snake."""

    def rest(own: Rounding, other: Rounding) -> Rounding:
        ends = own.linear and own.linear <= other.products - other.linear
        return own._replace(linear=NONE, compounded=0) if ends else own

    return list(map(rest, terms, terms[::-1]))


def after(
    eqn: Eqn, entry: safety.Entry, operands: Sequence[Rounding], products: frozenset[Product]
) -> Rounding:
    """Returns the fact of a result that is computed from its operands' values."""
    name, kind, traits = eqn.primitive.name, entry.kind, entry.traits
    size = size_of(eqn.outvars[0].aval) if eqn.outvars else 0
    sizes = [size_of(x.aval) for x in eqn.invars]
    if len(products) > 1:
        last = max(product.layer for product in products)
        products = frozenset(x for x in products if x.layer == last or not x.fed)
    scales, moves = name in ("mul", "div", "dot_general"), kind in (safety.MOVE, safety.CAST)
    sums = (kind == safety.REDUCTION and traits & safety.SUMS) or (scales and size < sizes[0])
    alike = [x for x, n in zip(operands, sizes, strict=True) if n == size or moves or sums]
    reduced = _reduced(name, entry, operands, products, bool(sums))
    if reduced and not alike:
        alike = list(operands)
    origins = _union(x.origins for x in alike)

    region: Sequence[Rounding] = ()
    if scales or name == "select_n":
        region = operands if reduced else gated(operands)
    elif name == "add" and not any(x.reduced for x in operands):
        region = _bent_by_a_term(operands)
    elif kind in safety.LINEAR_KINDS or traits & _JOINS or (reduced and not traits & safety.EXP):
        region = operands

    terms: Sequence[Rounding] = ()
    if kind in safety.LINEAR_KINDS or traits & (safety.UPDATES | safety.POWER):
        terms = operands
    elif name == "sqrt" or (scales and 1 in sizes):  # A norm may be rooted and squared again.
        terms = [x for x, n in zip(operands, sizes, strict=True) if n == size]
    squares, norms = _union(x.squares for x in terms), _union(x.norms for x in terms)
    is_product = scales and name != "div"
    if traits & safety.POWER or (is_product and operands[0].origins == operands[1].origins):
        squares |= operands[0].origins
    if sums:
        squares, norms = NONE, norms | squares | operands[0].squares
    if is_product and operands[0].reduced == operands[1].reduced == SUMMED:  # As of two means.
        norms |= operands[0].origins | operands[1].origins
    if (sums or name == "gather") and not operands[0].reduced:  # As a Gram matrix's diagonal is.
        norms |= _union(x.origins for x in operands[0].linear if x.is_gram)

    keeps = moves or kind == safety.REPEAT or scales or name == "select_n"
    return Rounding(
        origins if len(origins) <= _ORIGINS else NONE,
        products,
        _union(x.linear for x in region) & products,
        squares,
        norms,
        max((x.compounded for x in region), default=0),
        reduced,
        _adapter(eqn, operands, sizes) if region else 0,
        bool(traits & safety.EXP) or (keeps and any(x.exponential for x in operands)),
        any(x.solved for x in region),
        (scales and any(x.reduced == ROOTED for x in operands)) or (moves and operands[0].unit),
    )


def is_low_rank(eqn: Eqn) -> bool:
    """Returns whether an op is a product with far more rows and columns than its rank."""
    if eqn.primitive.name == "mul":  # A column times a row, as in `jnp.outer`.
        shapes = [[n == 1 for n in x.aval.shape] for x in eqn.invars]
        return sorted(shapes) == [[False, True], [True, False]]
    if eqn.primitive.name != "dot_general":
        return False
    m, k, n = summaries.dot_sizes(eqn)
    return 2 * k <= min(m, n)


def _reduced(
    name: str, entry: safety.Entry, operands: Sequence[Rounding], products: Any, sums: bool
) -> int:
    if sums or (name == "gather" and any(x.is_gram for x in operands[0].linear)):
        return SUMMED
    # Constants, and gains beside a network's statistics, count for nothing.
    levels = [x.reduced for x in operands if (x.products if products else x.origins)]
    if not levels or not all(levels):
        return 0
    if name in ("sqrt", "rsqrt", "pow"):
        return ROOTED
    return SUMMED if entry.traits & safety.POWER else max(levels)


def _adapter(eqn: Eqn, operands: Sequence[Rounding], sizes: Sequence[int]) -> int:
    if is_low_rank(eqn) and not any(x.products for x in operands):
        return LOW_RANK
    found = max((x.adapter for x in operands), default=0)
    others = [x for x in operands if not x.adapter]
    # A merged weight may be divided by its own norm. One that meets an activation is no weight.
    mixed = any(x.products and not x.reduced for x in others)
    if not found or mixed or safety.kind_of(eqn) == safety.REDUCTION:
        return 0
    name = eqn.primitive.name
    is_sum = name == "scatter-add" or (name in ("add", "sub") and sizes[0] == sizes[1])
    return MERGED if is_sum and any(x.origins for x in others) else found


def _union(sets: Iterable[frozenset[Any]]) -> frozenset[Any]:
    return NONE.union(*sets)
