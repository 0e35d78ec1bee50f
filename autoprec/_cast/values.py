"""What the engine knows about an array beyond the type that the program sees."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from autoprec import _jax
from autoprec._jax import is_tracer
from autoprec._policy.dtypes import BF16, F32, FP16

if TYPE_CHECKING:
    from autoprec._cast.backward import Plan
    from autoprec._cast.chains import Step

NARROW = frozenset((BF16, FP16))
CASTABLE = NARROW | {F32}


def dtype_of(aval: Any) -> Any:
    """Returns an array type's dtype, and None for tokens, references and the like."""
    return aval.dtype if isinstance(aval, jax.core.ShapedArray) else None


def size_of(aval: Any) -> int:
    """Returns the number of elements, counting a symbolic size as large."""
    return math.prod(n if isinstance(n, int) else 1024 for n in getattr(aval, "shape", ()))


def cast(array: Any, dtype: np.dtype) -> Any:
    """Returns `array` in `dtype`, emitting nothing if it is in it already."""
    return array if jax.typeof(array).dtype == dtype else _jax.convert(array, dtype, False)


class Value:
    """One array of the program.

    Attributes:
        aval: Its declared type, which is all that the program ever sees.
        data: The array as it was computed: narrower than declared after a matmul, and wider
            after float32 arithmetic in a model written in 16 bits.
        step: How to compute it again, while it is part of a chain.
        activation: Whether it derives from a matmul's result.
        widened_from: The 16-bit dtype that the program widened it, or an ancestor, from.
        reduced: Whether it is a reduction of such a widened value.
        settled: Copies made by replaying its chain, by dtype.
        shared: The last of those before its cast, for a skip connection to continue from.
        origin: For a copy that need not be saved, its plan and the arrays that rebuild it.
        replayed: Whether it is inside a chain that has been emitted again.
        consumed: Whether a matmul has read it.
    """

    __slots__ = (
        "_typed", "_used", "_wide", "activation", "aval", "consumed", "data", "dtype", "origin",
        "reduced", "replayed", "settled", "shared", "step", "widened_from",
    )  # fmt: skip

    def __init__(self, data: Any, aval: Any = None, *, activation: bool = False) -> None:
        self.data = data
        self.aval = jax.typeof(data) if aval is None else aval
        self._typed = data if aval is None else None  # Known to have the declared type.
        self.dtype = dtype_of(self.aval)
        self.activation = activation
        self.step: Step | None = None
        self.widened_from: np.dtype | None = None
        self.reduced = False
        self.settled: dict[Any, Value] = {}
        self.shared: Value | None = None
        self.origin: tuple[Plan, Any] | None = None
        self.replayed = self.consumed = False
        self._wide: Any = None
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
        if stored == F32 or not is_tracer(self.data):
            return cast(self.data, dtype)
        if dtype == stored and not self._used:
            self._used = True
            return self.data
        if self._wide is None:
            self._wide = cast(self.data, F32)
        return cast(self._wide, dtype)

    def visible(self) -> Any:
        """Returns the value with exactly its declared type."""
        if self.data is self._typed or self.dtype not in CASTABLE:
            return self.data
        array = self.data if self.stored_dtype == self.dtype else self.read(self.dtype)
        if jax.typeof(array).weak_type != self.aval.weak_type:
            array = _jax.convert(array, self.dtype, self.aval.weak_type)
        return array


class Deferred(Value):
    """A value in its declared dtype, which is not computed unless something reads it."""

    __slots__ = ("_compute", "_data")
    _data: Any

    def __init__(self, compute: Callable[[], Any], aval: Any) -> None:
        super().__init__(None, aval)
        self._compute = compute

    @property
    def pending(self) -> bool:
        return self._data is None

    @property
    def data(self) -> Any:
        if self._data is None:
            self._data = self._compute()
        return self._data

    @data.setter
    def data(self, data: Any) -> None:
        self._data = data

    @property
    def stored_dtype(self) -> Any:
        return self.dtype


class Table:
    """Finds the `Value` behind an array that the program holds, for as long as it holds it."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Value]] = {}

    def find(self, array: Any) -> Value:
        """Returns the array's value; a plain one if we did not make the array."""
        entry = self._entries.get(id(array))
        if entry is not None:
            return entry[1]
        value = Value(array)
        if is_tracer(array) and value.dtype in NARROW:
            self.add(array, value)  # So that its uses share one float32 copy.
        return value

    def clear(self) -> None:
        self._entries.clear()

    def add(self, array: Any, value: Value) -> None:
        """Remembers `value`. If that holds `array` itself, both live as long as the table."""
        key, table = id(array), weakref.ref(self)

        def forget(_: Any) -> None:
            if (alive := table()) is not None:
                alive._entries.pop(key, None)

        self._entries[key] = weakref.ref(array, forget), value
