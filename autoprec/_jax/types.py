"""JAX's types, named once, and what every layer asks of them."""

import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, Var  # noqa: F401

# JAX's own annotations give an operand's type neither shape nor dtype, so these stay open.
Array: TypeAlias = Any  # An array, a tracer or a literal's value.
DType: TypeAlias = Any  # That of an array or a random key, or None for a token.
Params: TypeAlias = dict[str, Any]  # Those of a primitive.
Aval: TypeAlias = Any  # The type of an array.
Atom: TypeAlias = Any  # An operand: a variable or a literal.
Eqn: TypeAlias = Any
Some: TypeAlias = dict[int, Any]  # Some arrays of a list, by position.
AnyJaxpr: TypeAlias = Any  # Closed or not, until JAX 0.10 is dropped.


def dtype_of(aval: Aval) -> Any:
    """Returns an array type's dtype, and None for tokens, references and the like."""
    return aval.dtype if isinstance(aval, jax.core.ShapedArray) else None


def is_inexact(value: Array | Aval) -> bool:
    """Returns whether an array or a type holds real or complex floating-point numbers."""
    return jnp.issubdtype(getattr(value, "dtype", bool), jnp.inexact)


def size_of(aval: Aval | int) -> int:
    """Returns a type's number of elements, or a size, counting a symbolic size as large."""
    shape = getattr(aval, "shape", ()) if isinstance(aval, jax.core.AbstractValue) else (aval,)
    size = math.prod(shape)
    return size if type(size) is int else math.prod(n if type(n) is int else 1024 for n in shape)
