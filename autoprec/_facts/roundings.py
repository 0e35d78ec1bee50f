"""Which matmuls' roundings each value shows, and which ops cannot bear them."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from autoprec import _jax
from autoprec._facts import summaries
from autoprec._jax import Atom, Eqn, Params, Path, dtype_of, size_of
from autoprec._policy import safety, uses
from autoprec._policy.dtypes import CASTABLE

FEW_CHOICES = 512  # A router has fewer experts than this, and a vocabulary has more tokens.
_AVERAGED = 16  # A value this many times smaller than a product no longer shows its rounding.
_ORIGINS = 4
_NONE: frozenset[Any] = frozenset()
_PASS = safety.LABEL | safety.UPDATES | safety.RUNNING_TOTAL | safety.ACROSS | safety.ELEMENTWISE
_PASS |= safety.SUMS | safety.ANY_DTYPE | safety.SELECTS | safety.MULTIPLIES


@dataclasses.dataclass(eq=False)
class Product:
    """One matmul.

    Attributes:
        path: The calls around it, and then its own equation.
        origins: Those of its operands; see `Rounding`.
        layer: How many matmuls lead to it, counting itself.
        fed: Whether its result has reached another matmul, or an op that we cannot follow.
    """

    path: Path
    origins: frozenset[Hashable]
    layer: int
    fed: bool = False


class Rounding(NamedTuple):
    """What is known of one value.

    Attributes:
        origins: The arrays that it is an elementwise function or a move of.
        products: The matmuls that it derives from with none in between, less earlier layers'.
        linear: Those that have only been moved, added or scaled since.
        squares: The origins of which it is a power.
        norms: The origins whose sums of squares it is linear in.
        exponential: Whether it is an exponential, at most moved, masked or scaled since.
    """

    origins: frozenset[Hashable] = _NONE
    products: frozenset[Product] = _NONE
    linear: frozenset[Product] = _NONE
    squares: frozenset[Hashable] = _NONE
    norms: frozenset[Hashable] = _NONE
    exponential: bool = False


def new(origin: Hashable) -> Rounding:
    """Returns the fact of an array that is like no other."""
    return Rounding(frozenset((origin,)))


class Roundings(_jax.Walker[Rounding]):
    """Follows the result of each matmul to its uses.

    Attributes:
        products: Every matmul, by its path.
        unsafe: Each matmul with a use that cannot bear its rounding, and the path of that op.
    """

    def __init__(self, mapped: int = 1) -> None:
        self._mapped = mapped
        self.products: dict[Path, Product] = {}
        self.unsafe: dict[tuple[Product, uses.Use], Path] = {}

    def constant(self, atom: Atom, path: Path) -> Rounding:
        return new(id(atom)) if size_of(atom.aval) > 1 else Rounding()

    def join(self, one: Rounding, other: Rounding) -> Rounding:
        return one if one is other else Rounding(*(a | b for a, b in zip(one, other, strict=True)))  # type: ignore[arg-type,operator]

    def apply(self, eqn: Eqn, operands: list[Rounding], path: Path) -> Sequence[Rounding]:
        entry, here = safety.lookup(eqn.primitive.name), (*path, eqn)
        fresh = (new((here, i)) for i in range(len(eqn.outvars)))
        if entry.kind == safety.CALL:
            if not summaries.summarise_eqn(eqn).floats:
                return list(fresh)
            if through := self.call(eqn, operands, path):
                return through[0]
        products = _NONE.union(*(x.products for x in operands))
        if products:
            self.unsafe.update(dict.fromkeys(self._uses(eqn, operands), here))
        if entry.kind == safety.MATMUL and summaries.is_product(eqn):
            return [self._multiply(here, operands, products)._replace(origins=next(fresh).origins)]
        if entry.traits & safety.RANKS:
            return list(fresh)
        passes = entry.traits & _PASS or eqn.primitive.name == _jax.CUSTOM_JVP  # If it is eager.
        if entry.kind not in safety.CHEAP_KINDS and not passes:
            for product in products if eqn.outvars else ():
                product.fed = True
            return list(fresh)
        if entry.traits & safety.LABEL and len(operands) == len(eqn.outvars):
            return operands
        shown = _after(eqn, entry, operands, products)
        return [
            shown._replace(origins=shown.origins or other.origins)
            if dtype_of(var.aval) in CASTABLE
            else other
            for var, other in zip(eqn.outvars, fresh, strict=True)
        ]

    def needs(
        self, use: uses.Use, shown: Rounding, size: int
    ) -> Iterator[tuple[Product, uses.Use]]:
        """Yields the matmuls that a use of one value bears on, each with the rule that takes it."""
        for product in shown.products:
            eqn = product.path[-1]
            if not shows(product, size):
                continue
            sizes = [size_of(x.aval) for x in (*eqn.invars[:2], *eqn.outvars)]
            if use not in (uses.SHARP, uses.ROUTER):
                yield product, use
            elif not is_toy(sizes, self._mapped):
                is_matrix = eqn.primitive.name == "dot_general" and not summaries.is_batched(eqn)
                yield product, use if is_matrix else uses.SHARP

    def _multiply(
        self, path: Path, operands: Sequence[Rounding], read: frozenset[Product]
    ) -> Rounding:
        for earlier in read:
            earlier.fed = True
        origins = operands[0].origins | operands[1].origins
        layer = 1 + max((earlier.layer for earlier in read), default=0)
        product = self.products.setdefault(path, Product(path, origins, layer))
        product.origins |= origins
        return Rounding(products=frozenset((product,)), linear=frozenset((product,)))

    def _uses(self, eqn: Eqn, operands: Sequence[Rounding]) -> Iterator[tuple[Product, uses.Use]]:
        if eqn.primitive.name in ("add", "sub"):
            for cross, norms in operands, operands[::-1]:
                terms = frozenset(x for x in cross.linear if x.origins & norms.norms)
                yield from self.needs(
                    uses.DISTANCE, Rounding(products=terms), size_of(eqn.outvars[0].aval)
                )
        for atom, shown in zip(eqn.invars[: eqn.params.get("num_keys")], operands, strict=False):
            if shown.products and (use := _use(eqn, atom, shown)):
                yield from self.needs(use, shown, size_of(atom.aval))


def shows(product: Product, size: int) -> bool:
    """Returns whether a value of this size is large enough to show a product's rounding."""
    return size_of(product.path[-1].outvars[0].aval) <= _AVERAGED * size


def is_toy(sizes: Sequence[int], mapped: int) -> bool:
    """People try autocast on such products first. `sizes` are the operands' and the result's."""
    return max(sizes) * mapped <= 256 and min(sizes[:2]) <= 64


def sorted_axis(params: Params) -> int:
    """Returns the axis along which a top-k or a sort ranks."""
    return next(
        (params[x] for x in ("axis", "dimension", "reduction_dimension") if x in params), -1
    )


def _use(eqn: Eqn, operand: Atom, shown: Rounding) -> uses.Use | None:
    entry = safety.lookup(eqn.primitive.name)
    if entry.traits & safety.FACTORISES:
        return uses.LINEAR_ALGEBRA
    if entry.traits & safety.RANKS and operand.aval.shape:
        choices = size_of(operand.aval.shape[sorted_axis(eqn.params)])
        return uses.ROUTER if choices <= FEW_CHOICES else uses.SHARP
    if entry.traits & (safety.ARGMAX | safety.PERIODIC):
        return uses.SHARP
    if entry.kind == safety.REDUCTION and entry.traits & safety.SUMS and shown.exponential:
        return uses.SHARP
    if entry.kind == safety.CAST and eqn.params["new_dtype"].kind in "iu":
        return uses.INDEX if eqn.params["new_dtype"].itemsize > 1 else None  # Else it quantises.
    return None


def _after(
    eqn: Eqn, entry: safety.Entry, operands: Sequence[Rounding], products: frozenset[Product]
) -> Rounding:
    """Returns the fact of a result that is computed from its operands' values."""
    name, size = eqn.primitive.name, size_of(eqn.outvars[0].aval) if eqn.outvars else 0
    sizes = [size_of(x.aval) for x in eqn.invars]
    if len(products) > 1:
        last = max(product.layer for product in products)
        products = frozenset(x for x in products if x.layer == last or not x.fed)
    alike = [x for x, n in zip(operands, sizes, strict=True) if n == size]
    origins = _NONE.union(*(x.origins for x in (operands if entry.kind == safety.MOVE else alike)))
    scales = name in ("mul", "div", "dot_general")
    squares = _NONE
    if entry.traits & safety.POWER or (scales and operands[0].origins == operands[1].origins):
        squares = operands[0].origins if name != "div" else _NONE
    terms: Sequence[Rounding] = ()
    if entry.kind in safety.LINEAR_KINDS or entry.traits & (safety.UPDATES | safety.POWER):
        terms = operands
    elif name == "sqrt" or (scales and 1 in sizes):  # A norm may be rooted and squared again.
        terms = alike
    norms = _NONE.union(*(x.norms for x in terms))
    if entry.kind == safety.REDUCTION and entry.traits & safety.SUMS:
        norms, terms = operands[0].squares, operands
    elif name == "dot_general" and size < sizes[0]:
        norms, squares = squares, _NONE
    keeps = entry.kind in (safety.MOVE, safety.REPEAT, safety.CAST) or scales or name == "select_n"
    return Rounding(
        origins if len(origins) <= _ORIGINS else _NONE,
        products,
        _NONE.union(*(x.linear for x in terms)) & products,
        squares.union(*(x.squares for x in terms if entry.kind != safety.REDUCTION)),
        norms,
        bool(entry.traits & safety.EXP) or (keeps and any(x.exponential for x in operands)),
    )
