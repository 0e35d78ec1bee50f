"""The programs whose results version 0.1 saved in `fixtures/run_0_1`, with pickle and Orbax."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

import autoprec

HISTORY = autoprec.Scaled("e4m3", history=3)
DELAYED = autoprec.FP8(inputs=HISTORY, weights=HISTORY, gradients="bf16", min_size=0)
INNER = {
    "adamw": optax.adamw(0.1),
    "schedule_free": optax.contrib.schedule_free_adamw(0.1),  # 0.1 narrowed its copy of weights.
}


def settings():
    rules = {hk.Linear: autoprec.Policy("fp8_rowwise", recompute=False), "head": "f32"}
    return [
        autoprec.Policy("fp16", modules=rules, ops={"tanh": "full"}, param_dtype="bf16"),
        autoprec.Policy(DELAYED, activation_dtype="bf16"),
        autoprec.DynamicLossScale(8, growth_interval=3),
        autoprec.StaticLossScale(4),
    ]


def run(name):
    """Returns a step, and the parameters, optimizer's state and FP8 state that it starts from."""
    options = {"loss_scale": "dynamic", "accumulate": 2, "state_dtype": "bf16"}
    tx = autoprec.optimizer(INNER[name], DELAYED, **options)
    loss_fn = autoprec.autocast(DELAYED)(lambda p, x: (x @ p["w"] + p["b"]).mean())
    grad_fn = autoprec.delayed_scaling(autoprec.value_and_grad(loss_fn))

    @jax.jit
    def step(carry, size):
        params, opt_state, fp8_state = carry
        x = size * np.ones((2, 4), np.float32)
        (_, grads), fp8_state = grad_fn(fp8_state, params, x, opt_state=opt_state)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, fp8_state

    params = {"w": jnp.ones((4, 4), jnp.bfloat16), "b": jnp.ones(4)}
    opt_state = tx.init(params)
    return step, (params, opt_state, grad_fn.init(params, jnp.ones((2, 4)), opt_state=opt_state))
