"""The safety list by use: matmuls that are unsafe for what they read, or for what reads them.

A *linear region* is a set of matmuls joined only by sums, scalings and moves. A network's are
short, since a norm or a nonlinearity follows each layer. Numerical code has neither.
"""

from collections.abc import Iterable
from typing import NamedTuple

# Narrow operands and a narrow result are separate choices. The accumulator is float32 anyway, so
# a float32 result costs only its bytes.
STRENGTHS = THROUGHOUT, PASSES, RANGE, RESULT = (
    "float32 throughout",
    "float32 throughout, or three bf16 passes if it is large",
    "bf16's range",
    "a float32 result",
)
LARGE = 2**32  # Multiplications.


class Use(NamedTuple):
    """One rule: its name, the matmuls that it takes, what they get, and why."""

    name: str
    matmul: str
    gets: str
    why: str

    def __str__(self) -> str:
        return f"it {self.matmul}, so it gets {self.gets}"


# fmt: off
USES = (
    RECURRENCE := Use(
        "recurrence", "is in a linear region that feeds itself, by a loop or a long chain", PASSES,
        "each rounding would be carried on and multiplied, as in filters, powers and poses"),
    LINEAR_ALGEBRA := Use(
        "linear_algebra",
        "is in a region that meets a solve or a factorisation, or in a loop to a tolerance",
        THROUGHOUT,
        "a rounded covariance is not positive definite, and no loop converges below the rounding"),
    CANCELLATION := Use(
        "cancellation", "is in a region that is subtracted from something of the same values",
        THROUGHOUT,
        "only the rounding is left of a distance, a covariance or one minus a cosine"),
    ROUTER := Use(
        "router", "is in a region that feeds an index, or a ranking of few choices", THROUGHOUT,
        "a rounding picks another expert, and bf16 cannot hold every integer above 256"),
    THIN := Use(
        "thin", "contracts at most four elements, or filters channels one by one", THROUGHOUT,
        "matrix units gain nothing, and coordinates and local variances need the bits"),
    ADAPTER := Use(
        "adapter", "reads a weight with a low-rank term that cannot be multiplied on its own",
        PASSES,
        "a small term is rounded away with the weight"),
    SPECTRUM := Use(
        "spectrum", "reads a spectrum or an unnormalised exponential under fp16", RANGE,
        "some of its values pass 65504, and others underflow"),
    SHARP := Use(
        "sharp", "would be rounded only to be widened again", RESULT,
        "a softmax or a caller reads absolute differences, and bf16 rounds 32 by up to 0.125"),
)
# fmt: on


def strongest(found: Iterable[Use | None]) -> Use | None:
    """Returns the rule that asks for the most, and of equal ones the first."""
    return min(filter(None, found), key=lambda use: STRENGTHS.index(use.gets), default=None)
