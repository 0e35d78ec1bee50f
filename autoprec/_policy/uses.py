"""The safety list by use: matmuls that are unsafe for what they read, or for what reads them."""

from collections.abc import Iterable
from typing import NamedTuple

# Narrow operands and a narrow result are separate choices. The accumulator is float32 anyway, so
# a float32 result costs only its bytes.
STRENGTHS = THROUGHOUT, RANGE, RESULT = "float32 throughout", "bf16's range", "a float32 result"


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
    WIDENED := Use(
        "widened", "reads an operand that the model widened from 16 bits", RESULT,
        "the cast asks for more than 16 bits, and the operands lose nothing by being narrow"),
    CONDENSING := Use(
        "condensing", "has a result far smaller than its operands", RESULT,
        "the bytes are few, and the long sums of a Gram matrix overflow fp16"),
    SHARP := Use(
        "sharp", "feeds a softmax, log-sum-exp, arg-max, ranking, sine or cosine", RESULT,
        "these read absolute differences, and bf16 rounds a value of 32 by up to 0.125"),
    LAST := Use(
        "last", "feeds no other matmul", RESULT,
        "rounding would save nothing, and logits that leave the block must be the loss's"),
    THIN := Use(
        "thin", "contracts at most four elements over many rows, or filters channels one by one",
        THROUGHOUT,
        "matrix units gain nothing, and coordinates and local variances need the bits"),
    ROUTER := Use(
        "router", "is small and feeds a top-k or a sort", THROUGHOUT,
        "a rounding picks another expert"),
    DISTANCE := Use(
        "distance", "is the cross term of a squared distance", THROUGHOUT,
        "it cancels against the float32 norms"),
    INDEX := Use(
        "index", "feeds a cast to an integer", THROUGHOUT,
        "bf16 cannot hold every integer above 256"),
    LINEAR_ALGEBRA := Use(
        "linear_algebra", "feeds a factorisation or a solve", THROUGHOUT,
        "a rounded covariance is no longer positive definite"),
    SOLUTION := Use(
        "solution", "is not large, and reads the result of a factorisation or a solve", THROUGHOUT,
        "a posterior covariance subtracts it from a value of nearly the same size"),
    SPECTRUM := Use(
        "spectrum", "reads a spectrum under fp16", RANGE,
        "the power in one bin passes 65504, and that in others underflows"),
    TOLERANCE := Use(
        "tolerance", "is in a loop that stops on a tolerance", THROUGHOUT,
        "the loop cannot converge below the rounding noise"),
)
# fmt: on


def strongest(found: Iterable[Use | None]) -> Use | None:
    """Returns the rule that asks for the most, and of equal ones the first."""
    return min(filter(None, found), key=lambda use: STRENGTHS.index(use.gets), default=None)
