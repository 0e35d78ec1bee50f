"""What the benchmark needs to know about a model, and the ways to cast one by hand."""

import dataclasses
import functools
import math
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
        fused: The `implementation` of `jax.nn.dot_product_attention`. None writes attention out.
        head: What the loss saves: "whole" log-probabilities, only the "narrow" logits, or nothing,
            by running in "chunks" that multiply once more in the backward pass.
    """

    matmul: Any = None
    sensitive: Any = None
    pointwise: Any = None
    residual: Any = None
    recompute: bool = False
    fused: str | None = None
    head: str = "whole"

    def dot(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return cast(x, self.matmul) @ cast(w, self.matmul)

    def island(self, fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        """Decorates a function that makes the operand of a matmul."""

        def operand(*args: jax.Array) -> jax.Array:
            return cast(fn(*args), self.matmul)

        return jax.checkpoint(operand) if self.recompute else operand

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        """Returns causal attention on [batch, time, heads, size]. Queries may share keys."""
        if self.fused:
            return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=self.fused)

        @self.island
        def softmax(scores: jax.Array) -> jax.Array:
            scores = cast(scores, self.sensitive) * q.shape[-1] ** -0.5
            return jax.nn.softmax(jnp.where(jnp.tri(scores.shape[-1], dtype=bool), scores, -1e30))

        if (group := q.shape[2] // k.shape[2]) > 1:
            k, v = jnp.repeat(k, group, 2), jnp.repeat(v, group, 2)
        return jnp.einsum("bhts,bshd->bthd", softmax(jnp.einsum("bthd,bshd->bhts", q, k)), v)

    def head_loss(self, x: jax.Array, w: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns the mean cross-entropy of the logits `x @ w`."""
        if self.head == "whole":
            return self.cross_entropy(self.dot(x, w), labels)

        def total(x: jax.Array, labels: jax.Array) -> jax.Array:
            @jax.checkpoint
            def entropy(logits: jax.Array) -> jax.Array:
                logits = cast(logits, self.sensitive)
                picked = jnp.where(jnp.arange(w.shape[1]) == labels[..., None], logits, 0).sum(-1)
                return (jax.nn.logsumexp(logits, -1) - picked).sum()

            return entropy(self.dot(x, w))

        if self.head == "narrow":
            return total(x, labels) / labels.size
        rows = math.gcd(labels.size, 2048)
        chunks = x.reshape(-1, rows, x.shape[-1]), labels.reshape(-1, rows)
        return jax.lax.map(jax.checkpoint(lambda chunk: total(*chunk)), chunks).sum() / labels.size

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
    "torch_like_cudnn": Casts(BF16, F32, BF16, F32, fused="cudnn"),
    "expert": Casts(BF16, F32, BF16, BF16, recompute=True, fused="cudnn", head="narrow"),
    "expert_chunked": Casts(BF16, F32, BF16, BF16, recompute=True, fused="cudnn", head="chunks"),
}
# The rows of a model at a real size, where nobody would leave attention written out.
REAL_SIZE_ROWS = ("float32", "torch_like", "torch_like_cudnn", "expert", "expert_chunked")


def cast(x: jax.Array, dtype: Any) -> jax.Array:
    return x if dtype is None else x.astype(dtype)


def with_jmp(loss: Loss) -> Loss:
    """Returns `loss` as jmp's README casts it: parameters and inputs once, on the way in."""
    policy = jmp.get_policy("params=float32,compute=bfloat16,output=float32")
    return lambda config, *args: policy.cast_to_output(loss(config, *policy.cast_to_compute(args)))


def hand_cast_losses(loss: Callable[..., jax.Array], *names: str) -> dict[str, Loss]:
    """Returns the named versions of `loss(config, params, batch, casts)`."""
    return {
        name: with_jmp(functools.partial(loss, casts=UNCAST))
        if name == "jmp"
        else functools.partial(loss, casts=HAND_CASTS[name])
        for name in names
    }


def without_cudnn(loss: Loss) -> Loss:
    """Returns a version that runs anywhere, by sending cuDNN's arguments to JAX's own attention."""
    casts = getattr(loss, "keywords", {}).get("casts", UNCAST)
    if not casts.fused:
        return loss
    return functools.partial(loss, casts=dataclasses.replace(casts, fused="xla"))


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
