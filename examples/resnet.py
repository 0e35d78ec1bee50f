"""Trains a small Haiku ResNet, with BatchNorm state, to tell the direction of noisy stripes.

Run it with `python examples/resnet.py --precision=fp16`.
"""

from typing import Any

import haiku as hk
import jax
import numpy as np
import optax
from absl import app, flags, logging

import autoprec

CLASSES, WIDTH, BLOCKS = 4, 8, 2


def forward(images: jax.Array, is_training: bool) -> jax.Array:
    def conv_norm(x: jax.Array, stride: int = 1) -> jax.Array:
        x = hk.Conv2D(WIDTH, 3, stride, with_bias=False)(x)
        return hk.BatchNorm(True, True, decay_rate=0.9)(x, is_training)

    x = jax.nn.relu(conv_norm(images, stride=2))
    for _ in range(BLOCKS):
        x = jax.nn.relu(x + conv_norm(jax.nn.relu(conv_norm(x))))
    return hk.Linear(CLASSES, name="logits")(x.mean((1, 2)))


def stripes(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns 16 x 16 images, and the direction of the stripes in each."""
    labels = rng.integers(CLASSES, size=count)
    angle = np.pi * labels.reshape(-1, 1, 1, 1) / CLASSES
    y, x, _ = np.indices((16, 16, 1))
    waves = np.sin(x * np.cos(angle) + y * np.sin(angle) + rng.uniform(0, 6, angle.shape))
    return (waves + rng.normal(0, 0.5, waves.shape)).astype(np.float32), labels


def train(precision: autoprec.Policy | str, steps: int) -> list[float]:
    """Returns the loss at each step."""
    policy = autoprec.get_policy(precision)
    policy = autoprec.get_policy(policy, modules={"logits": "f32", **dict(policy.modules)})
    model = hk.without_apply_rng(autoprec.transform_with_state(forward, policy))
    tx = autoprec.optimizer(optax.sgd(0.05, momentum=0.9), policy)

    def loss_fn(params: hk.Params, state: hk.State, images: Any, labels: Any) -> Any:
        logits, state = model.apply(params, state, images, is_training=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), state

    @jax.jit
    def step(params: Any, state: hk.State, opt_state: Any, batch: Any) -> Any:
        grad_fn = autoprec.value_and_grad(loss_fn, has_aux=True)
        (loss, new_state), grads = grad_fn(params, state, *batch, opt_state=opt_state)
        updates, opt_state = tx.update(grads, opt_state, params)
        # A step that overflowed must not reach the running statistics either.
        state = autoprec.unless_skipped(opt_state, new_state, state)
        return optax.apply_updates(params, updates), state, opt_state, loss

    rng = np.random.default_rng(0)
    key = jax.random.key(0, impl="rbg")  # The default generator is slow to compile on a CPU.
    images, labels = stripes(rng, 256)
    params, state = jax.jit(model.init, static_argnums=2)(key, images, True)
    opt_state = tx.init(params)
    losses = []
    for _ in range(steps):
        params, state, opt_state, loss = step(params, state, opt_state, stripes(rng, 32))
        losses.append(float(loss))

    logits, _ = jax.jit(model.apply, static_argnums=3)(params, state, images, False)
    stats = autoprec.stats(opt_state)
    print(f"Loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    print(f"Held-out accuracy {np.mean(logits.argmax(-1) == labels):.1%}")
    print(f"Loss scale {stats.loss_scale:g}, {stats.skipped} steps skipped")
    return losses


if __name__ == "__main__":
    PRECISION = autoprec.flags.DEFINE_policy("precision", "bf16", "The format of matmuls.")
    STEPS = flags.DEFINE_integer("steps", 200, "Training steps.", lower_bound=1)

    def main(_: list[str]) -> None:
        logging.set_verbosity(logging.WARNING)
        train(PRECISION.value, STEPS.value)

    app.run(main)
