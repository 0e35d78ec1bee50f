"""A model of how long an H100 takes over a compiled program. It is no timing.

Each kernel takes a launch, and then the longer of its bytes and its matrix arithmetic, at rates
that good kernels reach. Caches, tile sizes and overlap are left out, so use it only to compare.
"""

import math
import re
from collections.abc import Iterator, Mapping

from benchmarks import hlo

LAUNCH_SECONDS = 2e-6
BYTES_A_SECOND = 3e12
FLOPS_A_SECOND = {8: 1300e12, 16: 700e12, 32: 350e12}  # By the bits of an operand.
ATTENTION_FLOPS_A_SECOND = 450e12


def milliseconds(text: str) -> float:
    """Returns the modelled time of one run of the program with this HLO."""
    computations = hlo.parse(text)
    types = {name: x.type for body in computations.values() for name, x in body.items()}
    seconds = 0.0
    for kernel in hlo.kernels(text):
        arithmetic = sum(_arithmetic(kernel.instruction, computations, types))
        one = LAUNCH_SECONDS + max(kernel.bytes / BYTES_A_SECOND, arithmetic)
        seconds += one * kernel.launches
    return 1e3 * seconds


def _arithmetic(
    op: hlo.Instruction, computations: Mapping[str, hlo.Computation], types: Mapping[str, str]
) -> Iterator[float]:
    """Yields the seconds of each matmul in an op."""
    if "__cudnn$fmha" in op.attributes:
        scores = re.findall(
            r'"intermediate_tensor_shape".*?"dimensions": ?\[([^\]]*)', op.attributes
        )
        flops = 2 * math.prod(_numbers(scores[0])) * _shape(types[op.operands[0]])[-1]
        matmuls = (5 if "Backward" in op.attributes else 2) / (1 + ('CAUSAL"' in op.attributes))
        yield flops * matmuls / ATTENTION_FLOPS_A_SECOND
    elif op.op == "dot" or "__cublas" in op.attributes:
        left = types[op.operands[0]]
        summed = re.findall(r'lhs_contracting_dim\w*"?[=:] ?[{\[]([^}\]]*)', op.attributes)
        length = math.prod(_shape(left)[dim] for dim in _numbers(summed[0]))
        bits = min(max(_numbers(left)[0], 8), 32)
        yield 2 * length * math.prod(_shape(op.type)) / FLOPS_A_SECOND[bits]
    elif op.op == "fusion":
        for inner in computations[op.callee("calls")].values():
            yield from _arithmetic(inner, computations, types)


def _shape(type_: str) -> list[int]:
    return _numbers(re.findall(r"\[([\d,]*)\]", type_)[0])


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))
