"""Tells a model's heads from its layers.

A head's errors go straight into the logits. Where its input has outliers, as a language model's
last hidden state does, 8 bits are too few for it.
"""

from collections.abc import Collection
from typing import NamedTuple

REASON = "a head stays in 16 bits, since outliers in its input would meet its rounding"


class Product(NamedTuple):
    """One matmul of a parameter, which sums `terms` for each of its `channels`."""

    parameter: int
    terms: int
    channels: int


class Heads:
    """What is learnt of a program's products while it is read.

    Attributes:
        products: All of them.
        inner: Those that a later weight multiplies.
        scored: Those that reach an exponential or an argmax with no weight in between.
        vocabularies: The lengths of the tables that the data looks rows up in.
    """

    def __init__(self) -> None:
        self.products: set[Product] = set()
        self.inner: set[Product] = set()
        self.scored: set[Product] = set()
        self.vocabularies: set[int] = set()

    def parameters(self, stored: Collection[int]) -> set[int]:
        """Returns which of the `stored` parameters are heads."""
        products = {x for x in self.products if x.parameter in stored}
        widths = {x.terms for x in self.products}

        def is_head(x: Product) -> bool:
            if x in self.scored or x.channels in self.vocabularies:
                return True
            # The last layer of a model with no head goes back to a width that the model has.
            return x.channels not in widths and len(stored) > 1

        return {x.parameter for x in products - self.inner if is_head(x)}
