"""Splits a batch, and scans over the parts."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec._cast.trees import widen
from autoprec._jax import Some, is_tracer, named_axes, swapped
from autoprec._policy.dtypes import F32
from autoprec._training.arrays import as_written
from autoprec._training.window import check_weight, shared_weight, weigh

# From the modules' state and a micro-batch to the next state, the loss, the aux and the gradients.
Step: TypeAlias = Callable[[Any, Some], tuple[Any, tuple[jax.Array, Any, Any]]]

_FIX = "Pass arguments that are not batched by keyword, or name the batch with batch_argnums=."


class Batch:
    """A call's positional arguments, from which each micro-batch takes its rows.

    Attributes:
        count: How many micro-batches there are.
        rows: How many rows the whole batch has.
        split: The arrays that differ between micro-batches: those with rows, and random keys.
        learned: The arguments that hold parameters, by position.
    """

    def __init__(
        self,
        args: Sequence[Any],
        argnums: int | Sequence[int],
        batch_argnums: int | Sequence[int] | None,
        count: int,
        modules: Sequence[int],
    ) -> None:
        trained = _positions("argnums", argnums, len(args))
        if batch_argnums is None:
            batched = [i for i in range(len(args)) if i not in (*trained, *modules)]
        else:
            batched = _positions("batch_argnums", batch_argnums, len(args))
        if set(batched) & set(trained):
            raise ValueError(
                f"batch_argnums={batch_argnums} overlaps argnums={argnums}. "
                "Gradients are averaged over micro-batches, so take them of parameters only."
            )
        self.count = count
        self._args = args
        self.learned = {i: args[i] for i in (*trained, *modules)}
        flat, self._structure = jax.tree.flatten_with_path({i: args[i] for i in batched})
        self._leaves = [leaf for _, leaf in flat]
        arrays = {
            i: x for i, x in enumerate(self._leaves) if isinstance(x, (jax.Array, np.ndarray))
        }
        rows = _rows({f"args{jax.tree_util.keystr(flat[i][0])}": x for i, x in arrays.items()})
        if rows % count or not rows:
            raise ValueError(
                f"microbatches={count} does not divide a batch of {rows} rows. "
                "Choose a divisor, or pad the batch and mask its loss."
            )
        self.rows = rows
        self.split = {i: x for i, x in arrays.items() if x.ndim or _is_key(x)}

    def part(self, index: jax.Array) -> Some:
        """Returns one micro-batch's arrays."""
        with as_written():
            return {i: self._take(x, index) for i, x in self.split.items()}

    def arguments(self, part: Some) -> list[Any]:
        """Returns the arguments with these arrays in place of the whole batch's."""
        batched = jax.tree.unflatten(self._structure, swapped(self._leaves, part))
        return swapped(self._args, batched)

    def has_rows(self, x: Any) -> bool:
        return x.shape[:1] == (self.rows,)

    def _take(self, x: Any, index: jax.Array) -> jax.Array:
        if not self.has_rows(x):
            return jax.random.fold_in(x, index)
        # Rows are dealt out like cards, so that each device has some of every micro-batch.
        hands = jnp.reshape(x, (self.rows // self.count, self.count, *x.shape[1:]))
        return lax.dynamic_index_in_dim(hands, index, axis=1, keepdims=False)


class Stateless:
    """Stands in for `nnx_modules.Threaded` where no state passes between micro-batches."""

    positions, state = (), None

    def call(self, fun: Callable[..., Any], state: None, args: Sequence[Any]) -> tuple[None, Any]:
        return None, fun(*args)

    def finish(self, state: None) -> None:
        pass


def average(
    step: Step,
    weight_fn: Callable[..., Any] | None,
    batch: Batch,
    like: Any,
    modules: Any,
) -> tuple[jax.Array, Any, Any]:
    """Returns the mean loss, the stacked aux, and the mean gradients, which are shaped `like`."""

    def body(carry: Any, index: jax.Array) -> tuple[Any, Any]:
        (grads, state), part = carry, batch.part(index)
        state, (loss, aux, part_grads) = step(state, part)
        with as_written():
            args = batch.arguments(part)
            weight = check_weight(weight_fn(*args), "weight_fn's result") if weight_fn else None
            if weight is not None:
                weight = shared_weight(weight, part_grads, named_axes())
                loss, part_grads = jax.tree.map(lambda x: weigh(x, weight), (loss, part_grads))
            # Losses are not summed in the carry: under shard_map, they may vary by device.
            return (jax.tree.map(jnp.add, grads, part_grads), state), (loss, weight, aux)

    with as_written():
        zeros = jax.tree.map(jnp.zeros_like, widen(like))
    (grads, state), (losses, weights, aux) = _scan(body, (zeros, modules.state), batch)
    modules.finish(state)
    with as_written():
        total = batch.count if weights is None else weights.sum()
        total = jnp.where(total == 0, 1, total).astype(F32)  # No data is not an overflow.
        return losses.sum() / total, aux, jax.tree.map(lambda g: g / total, grads)


def _scan(body: Callable[[Any, Any], Any], carry: Any, batch: Batch) -> tuple[Any, Any]:
    """`lax.scan` over the indices, except that an eager call does not compile `body` each time."""
    indices = jnp.arange(batch.count)
    if any(map(is_tracer, jax.tree.leaves((carry, indices, batch.split)))):
        return lax.scan(body, carry, indices)
    ys = []
    for index in indices:
        carry, y = body(carry, index)
        ys.append(y)
    with as_written():
        return carry, jax.tree.map(lambda *parts: jnp.stack(parts), *ys)


def _positions(name: str, argnums: int | Sequence[int], count: int) -> list[int]:
    positions = np.atleast_1d(argnums).tolist()
    if not all(isinstance(i, int) and -count <= i < count for i in positions):
        raise ValueError(
            f"{name}={argnums!r} does not fit a call with {count} positional arguments. "
            "Count them from 0."
        )
    return [i % count for i in positions]


def _is_key(x: Any) -> bool:
    """Recognises one key from `jax.random.key` or `jax.random.PRNGKey`."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x.shape == ()
    return x.shape == (2,) and x.dtype == jnp.uint32


def _rows(arrays: dict[str, Any]) -> int:
    """Returns the length of the first axis, on which all batched arrays must agree."""
    sizes = {name: x.shape[0] for name, x in arrays.items() if x.ndim and not _is_key(x)}
    if not sizes:
        raise ValueError(
            "microbatches= found no array to split. Pass the batch as a positional argument, "
            "with one example in each row."
        )
    (first, rows), *others = sizes.items()
    for name, size in others:
        if size != rows:
            raise ValueError(
                f"microbatches= cannot split both {first}, with {rows} rows, and {name}, with "
                f"{size}. {_FIX}"
            )
    return rows
