"""Follows the result of each matmul to the ops that cannot bear its rounding."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from autoprec import _jax
from autoprec._facts import regions, summaries
from autoprec._facts.regions import NONE, Product, Rounding, new
from autoprec._jax import Atom, Eqn, Params, Path, dtype_of, size_of
from autoprec._policy import safety, uses
from autoprec._policy.dtypes import CASTABLE

FEW_CHOICES = 512  # A router has fewer experts than this, and a vocabulary has more tokens.
_AVERAGED = 16  # A value this many times smaller than a product no longer shows its rounding.
LONG = 12  # A network compounds fewer roundings, even in linear attention with adapters.
THIN = 4  # A matmul that contracts no more than this gains nothing from a matrix unit.
_PASS = safety.LABEL | safety.UPDATES | safety.RUNNING_TOTAL | safety.ACROSS | safety.ELEMENTWISE
_PASS |= safety.SUMS | safety.ANY_DTYPE | safety.SELECTS | safety.MULTIPLIES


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
        return new(id(atom), atom.aval)

    def join(self, one: Rounding, other: Rounding) -> Rounding:
        return one if one is other else regions.joined(one, other)

    def trips(self, loop: Eqn) -> int | None:
        return _jax.counted_trips(loop) if loop.primitive.name == "while" else super().trips(loop)

    def apply(self, eqn: Eqn, operands: list[Rounding], path: Path) -> Sequence[Rounding]:
        entry, here = safety.lookup(eqn.primitive.name), (*path, eqn)
        fresh = (new((here, i)) for i in range(len(eqn.outvars)))
        if entry.kind == safety.CALL:
            if not summaries.summarise_eqn(eqn).floats:
                return list(fresh)
            if through := self.call(eqn, operands, path):
                return through[0]
        products = NONE.union(*(x.products for x in operands))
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
            return [x._replace(solved=bool(entry.traits & safety.FACTORISES)) for x in fresh]
        if entry.traits & safety.LABEL and len(operands) == len(eqn.outvars):
            return operands
        shown = regions.after(eqn, entry, operands, products)
        is_constant = operands and not products and not any(x.origins for x in operands)
        has_origins = shown.origins or is_constant

        def result(dtype: _jax.DType, other: Rounding) -> Rounding:
            if dtype in CASTABLE:
                return shown if has_origins else shown._replace(origins=other.origins)
            if dtype == np.bool_ and products:  # A mask is a gate, unless it guards a division.
                linear = shown.linear if shown.reduced else NONE
                return other._replace(products=shown.products, linear=linear, reduced=shown.reduced)
            return other

        return list(map(result, (dtype_of(var.aval) for var in eqn.outvars), fresh))

    def needs(
        self, use: uses.Use, products: Iterable[Product], size: int
    ) -> Iterator[tuple[Product, uses.Use]]:
        """Yields the matmuls that a use of one value bears on, each with the rule that takes it."""
        for product in products:
            if not shows(product, size) or (use is uses.SHARP and self._is_toy(product)):
                continue
            yield product, use
            if use.gets == uses.THROUGHOUT:
                # A network's layer that leads into the region has rounded operands anyway.
                whole = use is uses.LINEAR_ALGEBRA
                behind = (x for x in product.behind() if (whole or x.is_first) and not x.is_large)
                yield from ((x, use) for x in behind)

    def _is_toy(self, product: Product) -> bool:
        eqn = product.path[-1]
        return is_toy([size_of(x.aval) for x in (*eqn.invars[:2], *eqn.outvars)], self._mapped)

    def _multiply(
        self, path: Path, operands: Sequence[Rounding], read: frozenset[Product]
    ) -> Rounding:
        for earlier in read:
            earlier.fed = True
        layer = 1 + max((earlier.layer for earlier in read), default=0)
        product = self.products.setdefault(path, Product(path, layer))
        lhs, rhs = regions.gated(operands[:2])
        product.sides = product.sides[0] | lhs.origins, product.sides[1] | rhs.origins
        product.reads |= lhs.linear | rhs.linear
        product.is_first = all(x in product.reads and x.is_first for x in read)
        product.is_cosine = lhs.unit and rhs.unit
        product.compounded = min(1 + lhs.compounded + rhs.compounded, LONG)
        solved = (lhs.solved or rhs.solved) and not product.is_large
        self.unsafe.update(dict.fromkeys(_own_uses(product, lhs, rhs, solved), path))
        own, adapter = frozenset((product,)), not read and regions.is_low_rank(path[-1])
        result = Rounding(NONE, own, own, compounded=product.compounded, solved=solved)
        return result._replace(adapter=regions.LOW_RANK * adapter)

    def _uses(self, eqn: Eqn, operands: Sequence[Rounding]) -> Iterator[tuple[Product, uses.Use]]:
        if eqn.primitive.name in ("add", "sub"):
            size, subtracts = size_of(eqn.outvars[0].aval), eqn.primitive.name == "sub"
            for atom, own, other in zip(eqn.invars, operands, operands[::-1], strict=True):
                for product in own.linear:
                    if own.reduced and size_of(atom.aval) < product.size:
                        continue  # It is a statistic, in which the roundings average out.
                    near = _cancels(product, other, subtracts, other is operands[0])
                    if product.origins & other.norms or (near and not self._is_toy(product)):
                        yield from self.needs(uses.CANCELLATION, [product], size)
        for atom, shown in zip(eqn.invars[: eqn.params.get("num_keys")], operands, strict=False):
            for product in shown.products if dtype_of(atom.aval) in CASTABLE else ():
                if use := self._use(eqn, atom, shown, product):
                    yield from self.needs(use, [product], size_of(atom.aval))

    def _use(self, eqn: Eqn, operand: Atom, shown: Rounding, product: Product) -> uses.Use | None:
        entry, dot = safety.lookup(eqn.primitive.name), product.path[-1]
        if entry.traits & safety.FACTORISES:
            return uses.LINEAR_ALGEBRA
        if entry.traits & safety.RANKS and operand.aval.shape:
            few = size_of(operand.aval.shape[sorted_axis(eqn.params)]) <= FEW_CHOICES
            is_matrix = dot.primitive.name == "dot_general" and not summaries.is_batched(dot)
            return uses.ROUTER if few and is_matrix and not self._is_toy(product) else uses.SHARP
        if eqn.primitive.name == "acos":  # A small angle is all in the last digits of its cosine.
            return uses.CANCELLATION
        sums = entry.kind == safety.REDUCTION and entry.traits & safety.SUMS
        if entry.traits & (safety.ARGMAX | safety.PERIODIC) or (sums and shown.exponential):
            return uses.SHARP
        if entry.kind == safety.CAST and eqn.params["new_dtype"].kind in "iu":
            return uses.ROUTER if eqn.params["new_dtype"].itemsize > 1 else None  # Or it quantises.
        return None


def _own_uses(
    product: Product, lhs: Rounding, rhs: Rounding, solved: bool
) -> Iterator[tuple[Product, uses.Use]]:
    """Yields the matmuls that must not be rounded for what one of them reads."""
    if solved:
        yield product, uses.LINEAR_ALGEBRA
    if regions.MERGED in (lhs.adapter, rhs.adapter):
        yield product, uses.ADAPTER
    if _is_thin(product) and (poses := list(filter(_is_thin, product.reads))):
        yield from ((x, uses.THIN) for x in (product, *poses))
    if product.compounded >= LONG:
        # A large matmul that only leads into the region, or out of it, is a network's.
        behind = (x for x in product.behind() if not x.is_large or x.reads or x.is_gram)
        yield from ((x, uses.RECURRENCE) for x in (*behind, *[product] * (not product.is_large)))


def _is_thin(product: Product) -> bool:
    eqn = product.path[-1]
    return eqn.primitive.name == "dot_general" and summaries.dot_sizes(eqn)[1] <= THIN


def _cancels(product: Product, other: Rounding, subtracts: bool, from_it: bool) -> bool:
    """Returns whether a product meets a value that may be nearly equal to it.

    Args:
        product: The product.
        other: That value.
        subtracts: Whether they meet in a difference, as opposed to a sum.
        from_it: Whether the value comes first.
    """
    eqn, grams = product.path[-1], (x for x in (product, *other.linear) if x.is_gram)
    related = any(x.origins & product.origins and not x.is_large for x in grams)
    if subtracts and related and product not in other.products:
        return True  # A covariance, or a distance from orthogonality.
    if not other.origins and not other.products:  # A constant, as in `1 - cos`.
        is_matrix = eqn.primitive.name == "dot_general" and 1 not in summaries.dot_sizes(eqn)
        is_score = not subtracts and (product.is_large or summaries.is_batched(eqn))
        return (product.is_cosine and not is_score) or (subtracts and from_it and is_matrix)
    if not subtracts or product in other.products:
        return False
    if any(all(map(frozenset.intersection, x.sides, product.sides)) for x in other.linear):
        return True  # A finite difference.
    region = NONE.union(product.origins, *(x.origins for x in product.behind()))
    return not other.reduced and not other.origins.isdisjoint(region)  # A projection's residual.


def shows(product: Product, size: int) -> bool:
    """Returns whether a value of this size is large enough to show a product's rounding."""
    return product.size <= _AVERAGED * size


def is_toy(sizes: Sequence[int], mapped: int) -> bool:
    """People try autocast on such products first. `sizes` are the operands' and the result's."""
    return max(sizes) * mapped <= 256 and min(sizes[:2]) <= 64


def sorted_axis(params: Params) -> int:
    """Returns the axis along which a top-k or a sort ranks."""
    return next(
        (params[x] for x in ("axis", "dimension", "reduction_dimension") if x in params), -1
    )
