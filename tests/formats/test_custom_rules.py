import jax
import jax.numpy as jnp
import pytest

import autoprec
from tests.formats.reference import FP8_ROUNDING, any_size, error, normal


@pytest.mark.parametrize(
    "backward",
    [
        lambda saved, g: (g @ saved[1].T, saved[0].T @ g),
        lambda saved, g: jax.vjp(jnp.matmul, *saved)[1](g),
    ],
    ids=["written out", "by autodiff"],
)
def test_a_backward_rule_does_not_scale_gradients_as_inputs(backward):
    matmul = jax.custom_vjp(lambda x, w: x @ w)
    matmul.defvjp(lambda x, w: (jax.vjp(jnp.matmul, x, w)[0], (x, w)), backward)

    def loss_fn(x, w, g):
        return (matmul(x, w) * g).sum()

    x, w, g = normal((4, 8), (8, 8), (4, 8))
    recipe = any_size(inputs=autoprec.Scaled("e4m3", history=2))
    grad_fn = autoprec.delayed_scaling(jax.grad(autoprec.autocast(recipe)(loss_fn), (0, 1)))
    state, step = grad_fn.init(x, w, g), jax.jit(grad_fn)
    for _ in range(2):
        grads, state = step(state, x, w, 1e-8 * g)
        assert error(grads, (1e-8 * g @ w.T, 1e-8 * x.T @ g)) < FP8_ROUNDING
    assert list(state) == ["1"]
