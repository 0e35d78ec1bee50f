"""What the benchmark needs to know about a model, and the ways to cast one by hand."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import jmp

F32, BF16 = jnp.float32, jnp.bfloat16

Loss = Callable[[Any, Any, Any], jax.Array]  # (config, params, batch) -> scalar


@dataclasses.dataclass(frozen=True)
class Model:
    """A model at three sizes.

    Attributes:
        init: Maps a config and a random key to float32 parameters and one batch.
        losses: The versions of the model by name. "float32" has no casts.
        configs: "full" is compiled and timed, "small" gives the gradient error on a CPU, and
            "tiny" only checks that the code runs.
    """

    init: Callable[[Any, jax.Array], tuple[Any, Any]]
    losses: Mapping[str, Loss]
    configs: Mapping[str, Any]

    def shapes(self, config: Any) -> tuple[Any, Any]:
        """Returns the shapes of the parameters and the batch."""
        return jax.eval_shape(functools.partial(self.init, config), jax.random.key(0))


@dataclasses.dataclass(frozen=True)
class Casts:
    """The dtype in which each kind of op runs. None leaves its operands as they are.

    Attributes:
        matmul: Matmul operands, and so their results.
        sensitive: Softmax, norms and the loss.
        pointwise: Biases and activation functions.
        residual: The residual stream.
        recompute: Whether norms, softmax and activation functions are under `jax.checkpoint`.
    """

    matmul: Any = None
    sensitive: Any = None
    pointwise: Any = None
    residual: Any = None
    recompute: bool = False

    def dot(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return cast(x, self.matmul) @ cast(w, self.matmul)

    def island(self, fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        """Decorates a function that makes the operand of a matmul."""

        def operand(*args: jax.Array) -> jax.Array:
            return cast(fn(*args), self.matmul)

        return jax.checkpoint(operand) if self.recompute else operand

    def causal_softmax(self, scores: jax.Array, head_size: int) -> jax.Array:
        def weights(scores: jax.Array) -> jax.Array:
            scores = cast(scores, self.sensitive) * head_size**-0.5
            return jax.nn.softmax(jnp.where(jnp.tri(scores.shape[-1], dtype=bool), scores, -1e30))

        return self.island(weights)(scores)

    def cross_entropy(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        log_probs = jax.nn.log_softmax(cast(logits, self.sensitive))
        return -jnp.take_along_axis(log_probs, labels[..., None], -1).mean().astype(F32)


UNCAST = Casts()
HAND_CASTS = {
    "float32": UNCAST,
    "all_bf16": Casts(BF16, BF16, BF16, BF16),
    "hand_tuned": Casts(BF16, F32, BF16, BF16),
    "torch_like": Casts(BF16, F32, BF16, F32),
    "matmul_only": Casts(BF16, F32, F32, F32),
    "matmul_only_recompute": Casts(BF16, F32, F32, F32, recompute=True),
    "hand_tuned_recompute": Casts(BF16, F32, BF16, BF16, recompute=True),
}


def cast(x: jax.Array, dtype: Any) -> jax.Array:
    return x if dtype is None else x.astype(dtype)


def with_jmp(loss: Loss) -> Loss:
    """Returns `loss` as jmp's README casts it: parameters and inputs once, on the way in."""
    policy = jmp.get_policy("params=float32,compute=bfloat16,output=float32")
    return lambda config, *args: policy.cast_to_output(loss(config, *policy.cast_to_compute(args)))


def hand_cast_losses(loss: Callable[..., jax.Array], *names: str) -> dict[str, Loss]:
    """Returns the named versions of `loss(config, params, batch, casts)`, and jmp's."""
    losses: dict[str, Loss] = {
        name: functools.partial(loss, casts=HAND_CASTS[name]) for name in names
    }
    return {**losses, "jmp": with_jmp(losses["float32"])}


def normal_like(shapes: Any, key: jax.Array, std: float) -> Any:
    """Returns a pytree of normal values. One draw serves all, since each shape costs a compile."""
    leaves, tree = jax.tree.flatten(shapes)
    values, start, out = std * jax.random.normal(key, sum(x.size for x in leaves)), 0, []
    for leaf in leaves:
        out.append(values[start : start + leaf.size].reshape(leaf.shape))
        start += leaf.size
    return tree.unflatten(out)


def shaped(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, F32)
