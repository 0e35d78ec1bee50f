"""Turns one parameter into the weight that is saved, and that weight into an operand."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._blocks.context import autocast
from autoprec._formats.bilinear import sharded_like
from autoprec._policy.dtypes import F32
from autoprec._serving.codes import BY_CHANNEL, GROUP, Packing
from autoprec._serving.reads import Form
from autoprec._serving.stored import Stored

_UNIT = "unit"  # 16-bit values with scales of 1.


class Storage(NamedTuple):
    """How a parameter is saved.

    Attributes:
        form: How it is read.
        kind: The name of its rounding; None for an array of 16 bits.
        packing: For 4 bits, their layout.
        axes: For those, the parameter's axes as they are saved. The summed ones are last, and the
            longest of them is the very last.
    """

    form: Form
    kind: str | None = None
    packing: Packing | None = None
    axes: tuple[int, ...] = ()

    @classmethod
    def of(cls, form: Form, shape: tuple[int, ...], bits: str | None) -> "Storage":
        """Returns the storage for a parameter, given what `weights=` asks for."""
        if not bits or not form.summed:  # With no axis to share it, each value would need a scale.
            return cls(form._replace(kept=""))
        if form.kept:
            # All of an 8-bit checkpoint has one layout, whichever of its weights have 8 bits.
            return cls(form, _UNIT if bits in BY_CHANNEL else None)
        if bits in BY_CHANNEL or form.is_table:
            return cls(form, "int8" if form.is_table else bits)
        axes = sorted(range(len(shape)), key=lambda i: shape[i] if i in form.summed else -1)
        if shape[axes[-1]] < GROUP // 4 or 0 in shape:  # Padding would take over 20 bits a value.
            return cls(form, "int8")
        return cls(form, bits, Packing(bits, -shape[axes[-1]] % GROUP), tuple(axes))

    @property
    def keys(self) -> tuple[str, str]:
        """The names of the values and the scales. No checkpoint of one kind reads as another."""
        return "values", "nf4_scales" if self.kind == "nf4" else "scales"

    @property
    def also_reads(self) -> tuple[Any, ...]:
        """The other dtypes that saved values may have."""
        return (np.dtype(jnp.int8), np.dtype(jnp.float8_e4m3fn)) if self.kind == _UNIT else ()

    def save(self, x: Any) -> Any:
        """Returns the parameter as it is saved, where it was. For a shape it returns shapes."""
        convert = functools.partial(_convert, storage=self)
        is_abstract, sharding = isinstance(x, jax.ShapeDtypeStruct), getattr(x, "sharding", None)

        def place(y: Any) -> Any:
            where = _jax.fitted(_transposed(sharding, self.axes), y.shape)
            if is_abstract:
                return jax.ShapeDtypeStruct(y.shape, y.dtype, sharding=where)
            return jax.device_put(y, where) if isinstance(where, jax.NamedSharding) else y

        # Waiting keeps one parameter's temporaries alive at a time.
        saved = jax.eval_shape(convert, x) if is_abstract else jax.block_until_ready(convert(x))
        return jax.tree.map(place, saved)

    def load(self, saved: Any, dtype: np.dtype) -> tuple[Stored, Any]:
        """Returns the operand for a program that was written for `dtype`, and its type there."""
        values, scales = (saved[key] for key in self.keys) if self.kind else (saved, None)
        values, form = jnp.asarray(values), self.form
        reason, order = form.kept if values.dtype == form.dtype else "", np.argsort(self.axes)
        stored = Stored(values, scales, form.dtype, dtype, self.packing, reason=reason)
        aval = jax.typeof(values).update(dtype=dtype)
        if self.packing:
            shape = tuple(self.packing.shape(aval.shape)[axis] for axis in order)
            sharding = _jax.fitted(_transposed(aval.sharding, order), shape)
            aval = aval.update(shape=shape, sharding=sharding)
        return stored.in_order(order.tolist()), aval


def _transposed(sharding: Any, axes: Any) -> Any:
    if not isinstance(sharding, jax.NamedSharding) or not len(axes):
        return sharding
    spec = [*sharding.spec, *[None] * len(axes)]
    return sharding.update(spec=jax.P(*(spec[axis] for axis in axes)))


@functools.partial(jax.jit, static_argnames="storage")
def _convert(x: jax.Array, storage: Storage) -> Any:
    form, kind, packing, axes = storage
    with autocast(enabled=False):
        if kind is None:
            return x.astype(form.dtype)
        if kind == _UNIT:
            parts = x.astype(form.dtype), jnp.ones_like(x.sum(form.summed, keepdims=True), F32)
        elif packing:
            whole = jax.typeof(x).update(sharding=jax.typeof(x).sharding.update(spec=jax.P()))
            parts = sharded_like(whole, functools.partial(_pack, packing))(x.transpose(axes))
        else:
            parts = BY_CHANNEL[kind](x.astype(F32), form.summed)
    return dict(zip(storage.keys, parts, strict=True))


def _pack(packing: Packing, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A stack of layers is packed one at a time."""
    return lax.map(packing.pack, x) if x.ndim > 2 else packing.pack(x)
