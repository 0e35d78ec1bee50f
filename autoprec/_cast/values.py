"""What the engine knows about an array beyond the type that the program sees."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Var

from autoprec import _jax
from autoprec._jax import is_tracer
from autoprec._policy.dtypes import BF16, F32, FP16

NARROW = frozenset((BF16, FP16))
CASTABLE = NARROW | {F32}


def dtype_of(aval: Any) -> Any:
    """Returns an array type's dtype, and None for tokens, references and the like."""
    return aval.dtype if isinstance(aval, jax.core.ShapedArray) else None


def size_of(aval: Any) -> int:
    """Returns a type's number of elements, or a size, counting a symbolic size as large."""
    shape = getattr(aval, "shape", ()) if isinstance(aval, jax.core.AbstractValue) else (aval,)
    return math.prod(n if isinstance(n, int) else 1024 for n in shape)


def cast(array: Any, dtype: np.dtype) -> Any:
    """Returns `array` in `dtype`, emitting nothing if it is in it already."""
    return array if jax.typeof(array).dtype == dtype else _jax.convert(array, dtype, False)


class Past(NamedTuple):
    """Where a value comes from.

    Attributes:
        activation: Whether it derives from a matmul's result.
        widened_from: The 16-bit dtype that the program widened it, or an ancestor, from.
        reduced: Whether it is a reduction of such a widened value.
        exact: Whether it is such a widened value itself, at most moved since.
        spectrum: Whether it derives from a Fourier transform, with no logarithm or matmul since.
        solved: Whether it derives from a factorisation or a solve, with no matmul since.
    """

    activation: bool = False
    widened_from: np.dtype | None = None
    reduced: bool = False
    exact: bool = False
    spectrum: bool = False
    solved: bool = False


_UNKNOWN = Past()


class Value(Var):
    """One array of the program. It is a jaxpr variable too, so equations can name it.

    Attributes:
        aval: Its declared type, which is all that the program ever sees.
        data: The array as it was computed: narrower than declared after a matmul, and wider
            after float32 arithmetic in a model written in 16 bits.
        past: See `Past`.
    """

    __slots__ = ("__weakref__", "_typed", "_used", "_wide", "data", "dtype", "past")
    aval: Any
    _typed: Any

    def __init__(self, data: Any, aval: Any = None, past: Past = _UNKNOWN) -> None:
        super().__init__(jax.typeof(data) if aval is None else aval)
        self.dtype = dtype_of(self.aval)
        self.past = past
        self.store(data)
        self._typed = data if aval is None else None

    def store(self, data: Any) -> None:
        """Sets the array, for all later readers."""
        self.data = data
        self._wide: Any = None
        self._typed = None  # The array, if it is known to have the declared type.
        self._used = False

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

    def __contains__(self, array: Any) -> bool:
        return id(array) in self._entries

    def find(self, array: Any) -> Value:
        """Returns the array's value; a plain one if we did not make the array."""
        if (entry := self._entries.get(id(array))) is not None:
            return entry[1]() or Value(array, past=entry[2])
        value = Value(array)
        if is_tracer(array):
            self.add(array, value, keep=value.dtype in NARROW)  # Its uses share a float32 copy.
        return value

    def clear(self) -> None:
        self._entries.clear()

    def add(self, array: Any, value: Value, *, keep: bool) -> None:
        """Remembers `value`, or without `keep` only its past once nothing else holds it.

        A kept value that holds `array` itself lives as long as the table.
        """
        key, table = id(array), weakref.ref(self)

        def forget(_: Any) -> None:
            if (alive := table()) is not None:
                alive._entries.pop(key, None)

        held = (lambda: value) if keep else weakref.ref(value)
        self._entries[key] = weakref.ref(array, forget), held, value.past
