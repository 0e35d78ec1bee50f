"""Fits an Equinox MLP to a smooth function of two variables.

Run it with `python examples/equinox_mlp.py --precision=fp16`.
"""

from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from absl import app, flags, logging

import autoprec


def samples(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    points = rng.uniform(-2, 2, (count, 2)).astype(np.float32)
    return points, np.sin(points[:, :1]) * points[:, 1:]


def train(precision: autoprec.Policy | str, steps: int) -> list[float]:
    """Returns the loss at each step."""
    # A path is the attributes that lead to a module: this one is `model.layers[2]`.
    policy = autoprec.get_policy(precision)
    policy = autoprec.get_policy(policy, modules={"layers/2": "f32", **dict(policy.modules)})
    model = eqx.nn.MLP(2, 1, width_size=64, depth=2, activation=jax.nn.gelu, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_inexact_array)
    tx = autoprec.optimizer(optax.adam(1e-2), policy)

    @autoprec.autocast(policy)
    def loss_fn(params: Any, points: Any, targets: Any) -> jax.Array:
        predictions = jax.vmap(eqx.combine(params, static))(points)
        return optax.squared_error(predictions, targets).mean()

    @jax.jit
    def step(params: Any, opt_state: Any, batch: Any) -> Any:
        loss, grads = autoprec.value_and_grad(loss_fn)(params, *batch, opt_state=opt_state)
        updates, opt_state = tx.update(grads, opt_state, params)
        return eqx.apply_updates(params, updates), opt_state, loss

    rng = np.random.default_rng(0)
    opt_state = tx.init(params)
    losses = []
    for _ in range(steps):
        params, opt_state, loss = step(params, opt_state, samples(rng, 128))
        losses.append(float(loss))

    stats = autoprec.stats(opt_state)
    print(f"Loss {losses[0]:.4f} -> {losses[-1]:.4f}")
    print(f"Loss scale {stats.loss_scale:g}, {stats.skipped} steps skipped")
    return losses


if __name__ == "__main__":
    PRECISION = autoprec.flags.DEFINE_policy("precision", "bf16", "The format of matmuls.")
    STEPS = flags.DEFINE_integer("steps", 200, "Training steps.", lower_bound=1)

    def main(_: list[str]) -> None:
        logging.set_verbosity(logging.WARNING)
        train(PRECISION.value, STEPS.value)

    app.run(main)
