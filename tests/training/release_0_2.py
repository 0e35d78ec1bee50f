"""The programs whose states version 0.2 saved in `fixtures/run_0_2`, with pickle and Orbax."""

import jax
import jax.numpy as jnp
import optax

import autoprec

SEARCH = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5))
OPTIMIZERS = {
    "unscaled": lambda: autoprec.optimizer(optax.adam(0.1), "bf16"),
    "scaled": lambda: autoprec.optimizer(optax.adam(0.1), "fp16"),
    "line_search": lambda: autoprec.optimizer(SEARCH, "bf16", accumulate=2),
    # 0.2 rounded Muon's coefficients, which have the shape of the bias.
    "muon": lambda: autoprec.optimizer(optax.contrib.muon(0.1), "bf16", state_dtype="bf16"),
}


def loss(params):
    return ((jnp.arange(4.0) @ params["w"] + params["b"] - jnp.arange(3.0)) ** 2).mean() / 50


def run(name):
    """Returns a step, and the parameters and the state that it starts from."""
    tx, params = OPTIMIZERS[name](), {"w": jnp.eye(4, 3), "b": jnp.ones(3)}

    @jax.jit
    def step(params, state):
        value, grads = autoprec.value_and_grad(loss)(params, opt_state=state)
        updates, state = tx.update(grads, state, params, value=value, grad=grads, value_fn=loss)
        return optax.apply_updates(params, updates), state

    return step, (params, tx.init(params))
