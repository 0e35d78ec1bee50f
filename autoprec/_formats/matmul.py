"""What the casting engine and a matmul format say to each other."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any, Protocol

import jax
import numpy as np

from autoprec._jax import Eqn, Primitive
from autoprec._policy.dtypes import F32, NAMES


@dataclasses.dataclass(frozen=True)
class Matmul:
    """One dot, ragged dot or convolution, as the program wrote it.

    Attributes:
        primitive: The op.
        params: Its parameters.
        shapes: The shapes of its two operands.
        extra: Operands after those two, such as a ragged dot's group sizes.
        wide_result: Whether the program or a rule asks for a result wider than its operands.
        activations: For each operand, whether it is known to derive from an earlier matmul.
        path: The named scopes around the op, outermost first.
        differentiated: Whether a `jax.grad` or `jax.jvp` inside the block produced the op, so
            that it may belong to a backward pass.
        custom_rule: `"forward"` inside a `custom_jvp` rule or the forward rule of a `custom_vjp`,
            `"backward"` inside its backward rule, and otherwise empty.
        weights: For each operand, whether it may be a weight whose gradient devices add up.
        reduce_dtype: The dtype in which they should.
        takes_custom_rules: Whether the transformations around the op take a `custom_jvp`.
        reported: Whether a report will read the op's source line.
    """

    primitive: Primitive
    params: Mapping[str, Any]
    shapes: tuple[tuple[Any, ...], tuple[Any, ...]]
    extra: tuple[Any, ...] = ()
    wide_result: bool = False
    activations: tuple[bool, bool] = (False, False)
    path: tuple[str, ...] = ()
    differentiated: bool = False
    custom_rule: str = ""
    weights: tuple[bool, bool] = (False, False)
    reduce_dtype: np.dtype = F32
    takes_custom_rules: bool = True
    reported: bool = False

    @classmethod
    def of(cls, eqn: Eqn) -> "Matmul":
        """Returns what an equation says by itself: its op and its shapes."""
        return cls(eqn.primitive, eqn.params, (eqn.invars[0].aval.shape, eqn.invars[1].aval.shape))

    def bind(self, lhs: jax.Array, rhs: jax.Array, dtype: Any, precision: Any = None) -> jax.Array:
        """Runs the op on these operands, with a result in `dtype`."""
        params = {**self.params, "preferred_element_type": np.dtype(dtype), "precision": precision}
        return self.primitive.bind(lhs, rhs, *self.extra, **params)

    @property
    def key(self) -> Hashable:
        """What is equal for matmuls that one pass runs alike."""
        how = self.wide_result, self.weights, self.reduce_dtype
        return self.primitive, *self.params.items(), *how

    @property
    def is_dot(self) -> bool:
        """Whether this is a plain `dot_general`."""
        return self.primitive.name == "dot_general"

    @property
    def is_convolution(self) -> bool:
        """Whether this is a convolution."""
        return self.primitive.name == "conv_general_dilated"

    @property
    def is_batched(self) -> bool:
        """Whether this is a dot with batch dimensions, as attention's are."""
        return self.is_dot and bool(self.params["dimension_numbers"][1][0])

    def dot_sizes(self) -> tuple[Any, Any, Any]:
        """Returns (M, K, N) for a dot, leaving out batch dimensions. Sizes may be symbolic."""
        contracting, batch = self.params["dimension_numbers"]
        m, n = (
            math.prod(size for axis, size in enumerate(shape) if axis not in (*summed, *shared))
            for shape, summed, shared in zip(self.shapes, contracting, batch, strict=True)
        )
        return m, math.prod(self.shapes[0][axis] for axis in contracting[0]), n


class Format(Protocol):
    """A way to run one matmul, forward and backward."""

    @property
    def name(self) -> str:
        """What reports call this format."""

    @property
    def operand_dtype(self) -> np.dtype:
        """The dtype in which `run` receives its operands."""

    def choose(self, matmul: Matmul) -> tuple["Format", str]:
        """Returns the format that takes `matmul`, and the reason if that is not this one."""

    def run(self, matmul: Matmul, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        """Returns the product in float32 or 16 bits. The engine restores the declared type."""


def is_plain(format: Format) -> bool:
    """Returns whether a format is one pass on its operands as they are."""
    return format.name == NAMES[format.operand_dtype]
