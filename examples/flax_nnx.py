"""Trains a Flax NNX classifier, with BatchNorm and dropout, on two spirals.

Run it with `python examples/flax_nnx.py --precision=fp16`.
"""

from typing import Any

import jax
import numpy as np
import optax
from absl import app, flags, logging
from flax import nnx

import autoprec


class Classifier(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(2, width, rngs=rngs)
        self.hidden = nnx.Linear(width, width, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(width, 2, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.norm(self.hidden(nnx.gelu(self.embed(x))))
        return self.head(self.dropout(nnx.gelu(x)))


def spirals(rng: np.random.Generator, count: int) -> tuple[Any, Any]:
    """Returns points in the plane, and the spiral that each lies on."""
    labels, radius = rng.integers(2, size=count), rng.uniform(0.5, 3, count)
    angle = 1.5 * radius + np.pi * labels + rng.normal(0, 0.2, count)
    return (radius * [np.cos(angle), np.sin(angle)]).T.astype(np.float32), labels


def train(precision: autoprec.Policy | str, steps: int) -> list[float]:
    """Returns the loss at each step."""
    policy = autoprec.get_policy(precision)
    policy = autoprec.get_policy(policy, modules={"head": "f32", **dict(policy.modules)})
    model = Classifier(64, nnx.Rngs(0))
    tx = autoprec.optimizer(optax.adam(1e-2), policy)
    graphdef, params, state = nnx.split(model, nnx.Param, ...)

    def loss_fn(params: Any, state: Any, points: Any, labels: Any) -> Any:
        model = nnx.merge(graphdef, params, state, copy=True)
        with autoprec.autocast(policy):
            loss = optax.softmax_cross_entropy_with_integer_labels(model(points), labels).mean()
        return loss, nnx.state(model, nnx.Not(nnx.Param))

    @jax.jit
    def step(params: Any, state: Any, opt_state: Any, batch: Any) -> Any:
        grad_fn = autoprec.value_and_grad(loss_fn, has_aux=True)
        (loss, new_state), grads = grad_fn(params, state, *batch, opt_state=opt_state)
        updates, opt_state = tx.update(grads, opt_state, params)
        state = autoprec.unless_skipped(opt_state, new_state, state)
        return optax.apply_updates(params, updates), state, opt_state, loss

    rng = np.random.default_rng(0)
    opt_state = tx.init(params)
    losses = []
    for _ in range(steps):
        params, state, opt_state, loss = step(params, state, opt_state, spirals(rng, 128))
        losses.append(float(loss))

    nnx.update(model, params, state)
    model.eval()
    points, labels = spirals(rng, 512)
    with autoprec.autocast(policy):
        logits = model(points)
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
