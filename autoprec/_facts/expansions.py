"""Which values may be attention's scores or a head's logits."""

from collections.abc import Sequence

from autoprec import _jax
from autoprec._facts import summaries
from autoprec._jax import Atom, Eqn, Path, size_of
from autoprec._policy import safety

SMALL = 16  # A value this many times smaller than the logits may be held whole.


class Expansions(_jax.Walker[int]):
    """Gives each value the size of the dot that it is about as large as and derives from, or 0.

    Only a dot that is batched, or has more columns than it sums over, counts.
    """

    def constant(self, atom: Atom, path: Path) -> int:
        return 0

    def join(self, one: int, other: int) -> int:
        return max(one, other)

    def apply(self, eqn: Eqn, operands: list[int], path: Path) -> Sequence[int]:
        if safety.kind_of(eqn) == safety.CALL and (through := self.call(eqn, operands, path)):
            return through[0]
        size = max(operands, default=0)
        if summaries.is_product(eqn):
            _, k, n = summaries.dot_sizes(eqn) if eqn.primitive.name == "dot_general" else (0, 0, 0)
            size = size_of(eqn.outvars[0].aval) * (n > k or summaries.is_batched(eqn))
        return [size * (size and size_of(var.aval) * SMALL > size) for var in eqn.outvars]
