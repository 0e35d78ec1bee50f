"""The dot of a few rows with a large stored weight, spelt so that no wider copy of it is made.

Such a dot does little but read the weight, so a copy would take longer than all the rest.
`lax.dot_general_ext` takes block scales, but in JAX 0.12.2 it has no derivative, no batching rule
and no CPU kernel.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._formats.bilinear import Axes, Bilinear
from autoprec._formats.dots import arrange
from autoprec._formats.matmul import Matmul
from autoprec._jax import Array, Eqn
from autoprec._policy.dtypes import F32, NARROW
from autoprec._serving.stored import Stored

LARGE = 2**16  # Elements of a weight.
_CPU_ROWS = 64
# Beyond these, a GPU's plain cores would take longer than a copy and a matmul, or XLA fuses less.
_GPU_ROWS = {"int4": 16, "nf4": 8}
_PIECE = 2**20  # Elements that a CPU widens at a time, and keeps in its cache.


@dataclasses.dataclass(frozen=True)
class FewRows:
    """One such dot. Each method takes the rows and the weight, and returns float32 sums.

    Attributes:
        names: Those of the axes of the rows, of the weight and of the result.
        count: How many rows there are, under any `vmap` too.
    """

    names: tuple[Axes, Axes, Axes]
    count: int

    @classmethod
    def of(cls, eqn: Eqn, side: int, x: Array) -> "FewRows | None":
        """Returns the dot that has its weight on this side and `x` on the other, if it is one."""
        matmul, out = Matmul.of(eqn), eqn.outvars[0].aval
        sizes = matmul.dot_sizes()[:: 1 if side else -1]
        if matmul.is_batched or not all(isinstance(size, int) and size for size in sizes):
            return None
        count, axes = sizes[0] * _jax.mapped_size(x), Bilinear.of(matmul).axes
        plain = eqn.invars[side].aval.dtype in NARROW and not out.sharding.mesh.explicit_axes
        fits = plain and count <= _CPU_ROWS and sizes[1] * sizes[2] >= LARGE
        return cls((axes[1 - side], axes[side], axes[2]), count) if fits else None

    def suits_a_gpu(self, w: Stored) -> bool:
        """XLA's matmul kernels widen 8 bits as they read them, but unpack nothing.

        It can sum many arrays in one kernel only along their last axes.
        """
        if not w.packing or w.pending or self.count > _GPU_ROWS[w.packing.kind]:
            return False
        is_summed = [name not in self.names[2] for name in self._as_stored(w)[0]]
        return is_summed == sorted(is_summed)

    def on_a_gpu(self, x: Array, w: Stored) -> Array:
        """Sums products, for all the rows in one kernel, which XLA fuses the unpacking into."""
        (own, _, out), (names, w) = self.names, self._as_stored(w)
        summed, kept = (tuple(name for name in own if (name in out) == y) for y in (False, True))
        x, weight = arrange(x.astype(F32), own, kept + summed), w.unscaled().values.astype(F32)
        x = lax.optimization_barrier(x)  # Or XLA would make each row in a kernel of its own.
        shape = x.shape[: len(kept)]
        terms = [arrange(x[row], summed, names) * weight for row in np.ndindex(*shape)]
        axes = [names.index(name) for name in summed]
        zeros = [np.float32(0)] * len(terms)
        sums = lax.reduce(terms, zeros, lambda a, b: list(map(jnp.add, a, b)), axes)
        result = jnp.stack(sums).reshape(shape + sums[0].shape)
        return arrange(result, (*kept, *(name for name in names if name in out)), out)

    def on_a_cpu(self, x: Array, w: Stored) -> Array:
        """Reads 16 bits as they lie, since XLA folds no transpose of them, and fewer by pieces."""
        (own, _, out), (names, w) = self.names, self._as_stored(w.unscaled() if w.pending else w)
        if w.packing:
            return _by_pieces(x.astype(F32), w, (own, names, out))
        if any(
            w.scales is not None and w.scales.shape[names.index(n)] > 1 for n in own if n in names
        ):
            w = w.unscaled()
        if w.values.dtype in NARROW:
            # XLA has no 16-bit kernel for a single row.
            rows = jnp.stack([x] * (1 + (self.count == 1)))
            sums = _dot(rows, w.values, (("copy", *own), names, ("copy", *out)))[0]
        else:
            sums = _by_pieces(x.astype(F32), dataclasses.replace(w, scales=None), (own, names, out))
        return sums if w.scales is None else sums * arrange(w.scales, names, out)

    def _as_stored(self, w: Stored) -> tuple[Axes, Stored]:
        """Returns the names of a weight's axes as they are stored, and the weight in that order."""
        return tuple(self.names[1][axis] for axis in np.argsort(w.order)), w.in_order(())


def _by_pieces(x: Array, w: Stored, names: tuple[Axes, Axes, Axes]) -> Array:
    """Takes a few of the weight's first axis at a time."""
    (own, (cut, *_), out), length = names, w.values.shape[0]
    wanted = -(-w.values.size * (2 if w.packing else 1) // _PIECE) if w.values.ndim > 1 else 1
    count = next(n for n in range(min(wanted, length), length + 1) if length % n == 0)

    def split(y: Array, axis: int = 0) -> Array:
        y = y.reshape(*y.shape[:axis], count, -1, *y.shape[axis + 1 :])
        return jnp.moveaxis(y, axis, 0)

    def piece(x: Array, part: Stored) -> Array:
        if not part.packing:
            return _dot(x, _widened(part.values, w.values.dtype), names)
        if names[1][-1] in out:
            return _dot(x, part.unscaled().values.astype(F32), names)
        axis = own.index(names[1][-1])
        x = jnp.pad(x, [(0, part.packing.padding * (i == axis)) for i in range(x.ndim)])
        even, odd = (
            _dot(lax.slice_in_dim(x, i, None, 2, axis), half.astype(w.rounded).astype(F32), names)
            for i, half in enumerate(part.packing.halves(part.values, part.scales))
        )
        return even + odd

    is_fp8 = jnp.issubdtype(w.values.dtype, jnp.floating)  # XLA would widen it to slice it.
    bits = lax.bitcast_convert_type(w.values, np.uint8) if is_fp8 else w.values
    parts = jax.tree.map(split, dataclasses.replace(w, values=bits))
    if cut in out:
        results, axis = lax.map(lambda part: piece(x, part), parts), out.index(cut)
        return lax.collapse(jnp.moveaxis(results, 0, axis), axis, axis + 2)
    pairs = split(x, own.index(cut)), parts
    [aval] = jax.make_jaxpr(piece)(*jax.tree.map(lambda y: y[0], pairs)).out_avals
    return lax.scan(lambda total, pair: (total + piece(*pair), None), _jax.zeros(aval), pairs)[0]


def _widened(bits: Array, dtype: np.dtype) -> Array:
    """A CPU looks an FP8 number up faster than it converts one."""
    if dtype == np.int8:
        return bits.astype(F32)
    table = jnp.asarray(np.arange(256, dtype=np.uint8).view(dtype).astype(F32))
    return table.at[bits].get(mode="promise_in_bounds")


def _dot(x: Array, w: Array, names: tuple[Axes, Axes, Axes]) -> Array:
    own, theirs, out = names
    summed = [name for name in theirs if name in own]
    numbers = [own.index(name) for name in summed], [theirs.index(name) for name in summed]
    sums = lax.dot_general(x, w, (numbers, ((), ())), preferred_element_type=F32)
    return arrange(sums, tuple(name for name in own + theirs if name in out), out)
