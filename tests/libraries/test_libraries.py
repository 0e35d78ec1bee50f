"""Other people's numerical code, unchanged, under autocast. Run with `make test-libraries`.

Each case returns a loss, its result and the steps that it took. Under autocast it must converge as
it does in float32, and its gradient must be within 5%.
"""

import functools

import diffrax
import jax
import jax.numpy as jnp
import keras
import lineax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import optimistix
import pytest
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import log_density

import autoprec
from tests import jaxprs

pytestmark = pytest.mark.parametrize("policy", ["bf16", "fp16"])


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def relative(got, want):
    got, want = ravel_pytree(got)[0], ravel_pytree(want)[0]
    return float(jnp.linalg.norm(got - want) / jnp.linalg.norm(want))


def compiled(fn, *args):
    """XLA's CPU backend would otherwise skip roundings that a GPU makes."""
    return jax.jit(fn).lower(*args).compile({"xla_allow_excess_precision": False})


def ode(solver, field, w, y0, end):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field), solver, 0, end, None, y0, args=w, max_steps=1024,
        stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-4),
    )  # fmt: skip
    return solution.ys[-1], solution.stats["num_steps"]


def adaptive_ode(w):
    def field(t, y, w):
        return jnp.tanh(y @ w[0]) @ w[1]

    return ode(diffrax.Tsit5(), field, w, normal(1, 16), 2.0)


def stiff_ode(w):
    basis = np.linalg.qr(np.random.default_rng(2).standard_normal((16, 16)))[0]
    decay = np.float32(basis * np.geomspace(1, 1000, 16) @ basis.T)

    def field(t, y, w):
        return jnp.tanh(w @ y + 1) - decay @ y

    return ode(diffrax.Kvaerno3(), field, w, normal(1, 16), 1.0)


def root(w):
    def residual(y, w):
        return y - jnp.tanh(w @ y + normal(1, 16))

    solution = optimistix.root_find(residual, optimistix.Newton(1e-5, 1e-5), jnp.zeros(16), w)
    return solution.value, solution.stats["num_steps"]


def least_squares(features):
    def residuals(p, features):
        return jnp.tanh(features @ p) - jnp.tanh(normal(1, 64) / 2)

    solver = optimistix.LevenbergMarquardt(1e-3, 1e-4)
    solution = optimistix.least_squares(residuals, solver, jnp.zeros(16), features)
    return solution.value, solution.stats["num_steps"]


def minimum(features):
    def objective(p, features):
        return jax.nn.softplus(features @ p).mean() + jnp.square(p).sum() / 20

    solution = optimistix.minimise(objective, optimistix.BFGS(1e-4, 1e-4), jnp.zeros(16), features)
    return solution.value, solution.stats["num_steps"]


def linear(solver, a):
    matrix = a @ a.T + jnp.eye(32) / 2
    operator = lineax.MatrixLinearOperator(matrix, lineax.positive_semidefinite_tag)
    solution = lineax.linear_solve(operator, normal(1, 32), solver)
    return solution.value, solution.stats.get("num_steps", 0)


def matrix_free(a):
    operator = lineax.FunctionLinearOperator(lambda x: a @ (x @ a) + x, jax.typeof(normal(1, 32)))
    solution = lineax.linear_solve(operator, normal(1, 32), lineax.BiCGStab(1e-4, 1e-4))
    return solution.value, solution.stats["num_steps"]


def low_rank_system(h):
    operator = lineax.MatrixLinearOperator(h @ h.T + jnp.eye(16))
    solution = lineax.linear_solve(operator, normal(1, 16), lineax.BiCGStab(1e-4, 1e-4))
    return solution.value, solution.stats["num_steps"]


SQUARE = normal(0, 32, 32) / 6
SOLVERS = {
    "diffrax_tsit5": (adaptive_ode, normal(0, 2, 16, 16) / 4),
    "diffrax_kvaerno3": (stiff_ode, normal(0, 16, 16) / 4),
    "optimistix_newton": (root, normal(0, 16, 16) / 8),
    "optimistix_levenberg_marquardt": (least_squares, normal(0, 64, 16)),
    "optimistix_bfgs": (minimum, normal(0, 64, 16)),
    "lineax_bicgstab": (functools.partial(linear, lineax.BiCGStab(1e-4, 1e-4)), SQUARE),
    "lineax_cg": (functools.partial(linear, lineax.CG(1e-4, 1e-4)), SQUARE),
    "lineax_cholesky": (functools.partial(linear, lineax.Cholesky()), SQUARE),
    "lineax_low_rank": (low_rank_system, normal(0, 16, 8)),
    "lineax_matrix_free": (matrix_free, SQUARE),
}


@functools.cache
def solve(name, policy):
    fn, argument = SOLVERS[name]

    @autoprec.autocast(policy, enabled=policy is not None)
    def loss(argument):
        solution, steps = fn(argument)  # Each library raises if it does not converge.
        return jnp.sin(solution).sum(), (solution, steps)

    gradient, (solution, steps) = compiled(jax.grad(loss, has_aux=True), argument)(argument)
    return solution, int(steps), gradient


@pytest.mark.parametrize("name", SOLVERS)
def test_a_solver_converges_as_in_float32(name, policy):
    solution, steps, gradient = solve(name, policy)
    want_solution, want_steps, want_gradient = solve(name, None)
    assert steps <= 1.25 * want_steps + 1
    assert relative(solution, want_solution) < 0.01
    assert relative(gradient, want_gradient) < 0.05


def test_an_ode_with_fixed_steps_has_narrow_matmuls(policy):
    def loss(w):
        term = diffrax.ODETerm(lambda t, y, w: jnp.tanh(y @ w[0]) @ w[1])
        solution = diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.1, normal(1, 32, 64), args=w)
        return jnp.square(solution.ys[-1]).mean()

    w, cast = normal(0, 2, 64, 64) / 8, autoprec.autocast(policy)(loss)
    assert jaxprs.narrow_share(jaxprs.trace(cast, w)) > 0.95  # The stages are summed by thin dots.
    assert relative(compiled(jax.grad(cast), w)(w), jax.grad(loss)(w)) < 0.01


def test_a_numpyro_low_rank_normal_has_its_density(policy):
    factor, noise = 3 * normal(0, 64, 8), jnp.full(64, 0.01)
    samples = normal(1, 32, 8) @ factor.T + normal(2, 32, 64) / 10

    def density(factor):
        return dist.LowRankMultivariateNormal(jnp.zeros(64), factor, noise).log_prob(samples)

    cast = compiled(autoprec.autocast(policy)(density), factor)
    assert relative(cast(factor), density(factor)) < 0.01


def train(loss, params, steps, rate):
    """Returns the first gradient, and the loss before each step of Adam."""
    adam, step = optax.adam(rate), compiled(jax.value_and_grad(loss), params)
    state, losses, first = adam.init(params), [], step(params)[1]
    update = jax.jit(adam.update)
    for _ in range(steps):
        value, gradient = step(params)
        updates, state = update(gradient, state)
        params = optax.apply_updates(params, updates)
        losses.append(float(value))
    return first, losses


def gaussian_process(x, y):
    """An RBF kernel, with the squared distances expanded into a matmul as is usual."""
    length, size, noise = (numpyro.sample(name, dist.LogNormal()) for name in ("l", "s", "n"))
    z = x / length
    distances = jnp.square(z).sum(1)[:, None] + jnp.square(z).sum(1) - 2 * z @ z.T
    covariance = size * jnp.exp(-distances / 2) + (noise + 1e-4) * jnp.eye(len(x))
    numpyro.sample("y", dist.MultivariateNormal(0.0, covariance), obs=y)


def test_a_numpyro_gaussian_process_fits_as_in_float32(policy):
    x = normal(0, 96, 8) / 2 + 1
    y = jnp.sin(x.sum(1) / 2) + normal(1, 96) / 20

    def loss(logs):
        return -log_density(gaussian_process, (x, y), {}, jax.tree.map(jnp.exp, logs))[0]

    start = {"l": jnp.float32(0.5), "s": jnp.float32(0), "n": jnp.float32(-4)}
    want_gradient, want = train(loss, start, 60, 0.05)
    gradient, losses = train(autoprec.autocast(policy)(loss), start, 60, 0.05)
    assert relative(gradient, want_gradient) < 0.05
    assert want[-1] < want[0] - 10
    assert losses[-1] == pytest.approx(want[-1], abs=0.5)  # Nats, over all 96 points.


def test_a_keras_model_trains_as_in_float32_with_narrow_matmuls(policy):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    images = keras.Input((8, 8, 3))
    x = layers.Conv2D(32, 3, padding="same")(images)
    x = layers.Reshape((64, 32))(layers.Activation("gelu")(layers.BatchNormalization()(x)))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 16)(x, x))
    x = layers.Dense(64, activation="gelu")(x)
    model = keras.Model(images, layers.Dense(10, name="head")(layers.GlobalAveragePooling1D()(x)))
    batch, labels = normal(0, 32, 8, 8, 3), np.arange(32) % 10
    state = [variable.value for variable in model.non_trainable_variables]

    def loss(weights):
        logits, _ = model.stateless_call(weights, state, batch, training=True)
        return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True).mean()

    weights = [variable.value for variable in model.trainable_variables]
    cast = autoprec.autocast(policy)(loss)
    assert jaxprs.narrow_share(jaxprs.trace(jax.grad(cast), weights)) > 0.99
    ruled = autoprec.explain(loss, autoprec.get_policy(policy, modules={"head": "f32"}))(weights)
    assert [(op.module, op.source.split(":")[0]) for op in ruled.wide_matmuls] == [
        ("head", __file__)
    ]
    want_gradient, want = train(loss, weights, 60, 0.01)
    gradient, losses = train(cast, weights, 60, 0.01)
    assert relative(gradient, want_gradient) < 0.05
    assert max(want[-1], losses[-1]) < want[0] / 20
