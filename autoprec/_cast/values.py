"""What the engine knows about an array beyond the type that the program sees."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._facts.pasts import UNKNOWN, Past
from autoprec._jax import Array, Aval, dtype_of, is_tracer
from autoprec._policy.dtypes import CASTABLE, F32, NARROW


def cast(array: Array, dtype: np.dtype) -> Any:
    """Returns `array` in `dtype`, emitting nothing if it is in it already."""
    return array if jax.typeof(array).dtype == dtype else _jax.convert(array, dtype, False)


def rounded(array: Array) -> Array:
    """Returns an array that no compiler may hold in more bits than its dtype has."""
    bits = jnp.finfo(array.dtype)
    return lax.reduce_precision(array, bits.nexp, bits.nmant)


def pinned(array: Array) -> Array:
    """Returns an array whose rounding to 16 bits, if it has one, both passes of a gradient see.

    XLA:CPU would drop it in the forward pass alone, so the backward pass could take other branches.
    """
    return _pin(array) if jax.typeof(array).dtype in NARROW else array


@jax.jit  # For JAX's caches.
def _pin(array: Array) -> Array:
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda xs, dots: (rounded(*xs), *dots))
    return identity(array)


@jax.custom_jvp
def standing_in(value: Array, array: Array) -> Array:
    """Returns `value` with the derivatives of `array`, which then need not be computed."""
    return value


@jax.custom_jvp
def standing_in_once(value: Array, array: Array) -> Array:
    """The same for one derivative. The next reads `value`'s own, which must be the true one."""
    return value


standing_in.defjvp(lambda xs, dots: (standing_in(*xs), dots[1]))
standing_in_once.defjvp(lambda xs, dots: (xs[0], dots[1]))


class Value:
    """One array of the program.

    Attributes:
        aval: Its declared type, which is all that the program ever sees.
        data: The array as it was computed: narrower than declared after a matmul, and wider
            after float32 arithmetic in a model written in 16 bits.
        past: See `Past`.
        made: For a 16-bit sum or difference in eager code, the op's name and operands.
    """

    __slots__ = ("__weakref__", "_typed", "_used", "_wide", "aval", "data", "dtype", "made", "past")

    def __init__(self, data: Any, aval: Aval = None, past: Past = UNKNOWN) -> None:
        self.data, self.past = data, past
        self.aval = jax.typeof(data) if aval is None else aval
        self.dtype = dtype_of(self.aval)
        self._typed = data if aval is None else None  # The array, if it has the declared type.
        self._wide: Any = None
        self._used = False
        self.made: tuple[str, list[weakref.ref[Any]]] = "", []

    @property
    def stored_dtype(self) -> Any:
        if self.data is self._typed or self.dtype not in CASTABLE:
            return self.dtype
        return jax.typeof(self.data).dtype

    def read(self, dtype: np.dtype) -> Any:
        """Returns the value in `dtype`, for one use.

        Autodiff sums the gradients of a shared array in that array's dtype. So only the first
        use of a 16-bit array gets the array itself; the others share a float32 copy.
        """
        stored = self.stored_dtype
        if stored not in NARROW or not is_tracer(self.data):
            return cast(self.data, dtype)
        if dtype == stored and not self._used:
            self._used = True
            return self.data
        if self._wide is None:
            self._wide = cast(self.data, F32)
        return cast(self._wide, dtype)

    def share(self, dtype: np.dtype) -> Any:
        """Returns the value for one use, in `dtype` if that takes no cast and else in float32."""
        return self.read(dtype if dtype == self.stored_dtype and not self._used else F32)

    def visible(self) -> Any:
        """Returns the value with exactly its declared type."""
        if self.data is self._typed or self.dtype not in CASTABLE:
            return self.data
        array = self.data if self.stored_dtype == self.dtype else self.read(self.dtype)
        if jax.typeof(array).weak_type != self.aval.weak_type:
            array = _jax.convert(array, self.dtype, self.aval.weak_type)
        return array


class Table:
    """Finds the `Value` behind an array that the program holds, for as long as it holds it."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Callable[[], Value | None], Past]] = {}

    def find(self, array: Array) -> Value:
        """Returns the array's value; a plain one if we did not make the array."""
        if (entry := self._entries.get(id(array))) is not None:
            return entry[1]() or Value(array, past=entry[2])
        value = Value(array)
        if is_tracer(array):
            self.add(array, value, keep=value.dtype in NARROW)  # Its uses share a float32 copy.
        return value

    def clear(self) -> None:
        self._entries.clear()

    def add(self, array: Array, value: Value, *, keep: bool) -> None:
        """Remembers `value`, or without `keep` only its past once nothing else holds it.

        A kept value that holds `array` itself lives as long as the table.
        """
        key, table = id(array), weakref.ref(self)

        def forget(_: Any) -> None:
            if (alive := table()) is not None:
                alive._entries.pop(key, None)

        held = (lambda: value) if keep else weakref.ref(value)
        self._entries[key] = weakref.ref(array, forget), held, value.past
