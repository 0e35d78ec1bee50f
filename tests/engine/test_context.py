"""Blocks: nesting, threads, caches, memory, named scopes and warnings."""

import concurrent.futures
import functools
import gc
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import autoprec
from autoprec import autocast, current_policy, get_policy
from tests import jaxprs
from tests.engine.transforms import TRANSFORMS, normal, relative_error

X, W = normal(0, 8, 8), normal(1, 8, 8)


def test_blocks_nest_and_unwind_on_exceptions():
    with autocast("bf16"):
        with pytest.raises(KeyError), autocast("fp16"):
            assert current_policy() == get_policy("fp16")
            raise KeyError
        with autocast("fp16", enabled=False):
            assert current_policy() is None
        assert current_policy() == get_policy("bf16")
        inside = X @ W
    assert current_policy() is None
    assert relative_error(inside, X @ W) > 1e-3


def test_a_block_belongs_to_one_thread():
    exact, block = X @ W, autocast("bf16")

    def elsewhere():
        outside = current_policy(), X @ W
        with block:
            return outside, X @ W

    with block, concurrent.futures.ThreadPoolExecutor(1) as pool:
        (policy, product), cast_product = pool.submit(elsewhere).result()
        np.testing.assert_array_equal(cast_product, X @ W)
    assert policy is None
    np.testing.assert_array_equal(product, exact)


def test_python_control_flow_and_side_effects_run_once():
    calls = []

    @autocast("bf16")
    def f(x, *, label):
        """Documented."""
        calls.append(label)
        return {"y": x @ W if (x @ W).sum() < 1e9 else None, "label": label}

    assert f(X, label="a")["label"] == "a"
    assert calls == ["a"]
    assert (f.__name__, f.__doc__) == ("f", "Documented.")


def test_output_dtype_casts_a_decorated_functions_floats():
    f = autocast("c=bf16,o=f16")(lambda x: (x @ x, jnp.arange(2), "text"))
    y, indices, text = f(X)
    assert (y.dtype, indices.dtype, text) == (jnp.float16, jnp.int32, "text")


def generator():
    yield


async def coroutine():
    pass


async def async_generator():
    yield


@pytest.mark.parametrize(
    "fn", [generator, coroutine, async_generator, functools.partial(generator)]
)
def test_generators_and_coroutines_are_refused(fn):
    with pytest.raises(TypeError, match="generator or coroutine"):
        autocast("bf16")(fn)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: autocast(), "needs a policy"),
        (lambda: autocast(jnp.sum), "is not a policy"),
        (lambda: autocast("bf16", enabled="no"), "not a bool"),
        (lambda: autocast("bf16")(3), "decorates functions"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_a_block_that_spans_a_yield_is_reported():
    def steps():
        with autocast("fp16"):
            yield

    iterator = steps()
    with pytest.raises(RuntimeError, match="cannot span a yield"), autocast("bf16"):
        next(iterator)
    with pytest.raises(RuntimeError, match="cannot span a yield"):
        next(iterator)
    assert current_policy() is None


@pytest.mark.parametrize(
    ("policy", "dtype", "steps"),
    [
        ("bf16", jnp.float32, 1000),
        ("bf16", jnp.bfloat16, 50),
        (get_policy("bf16", activation_dtype="bf16"), jnp.float32, 50),
    ],
)
def test_eager_training_in_one_block_neither_grows_nor_recompiles(policy, dtype, steps):
    x, w = X.astype(dtype), W.astype(dtype)
    tx = optax.sgd(0.01)
    compiles = []

    def listener(event, duration, **_):
        compiles.extend([event] if "backend_compile" in event else [])

    def step(w, state):
        loss, grad = jax.value_and_grad(lambda w: jnp.mean(jnp.square(x @ w)))(w)
        updates, state = tx.update(grad, state)
        return optax.apply_updates(w, updates), state, loss

    def footprint():
        gc.collect()
        return len(jax.live_arrays()), len(gc.get_objects())

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        with autocast(policy):
            w, state, first_loss = step(w, tx.init(w))
            after_first = len(compiles)
            for _ in range(2):
                w, state, loss = step(w, state)
            arrays, objects = footprint()
            for _ in range(steps):
                w, state, loss = step(w, state)
            assert footprint()[0] == arrays
            assert footprint()[1] < objects + steps  # A leak would cost several objects a step.
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert len(compiles) == after_first > 0
    assert loss < first_loss


def test_a_jitted_step_compiles_once_across_blocks():
    traces = []

    @jax.jit
    def step(x):
        traces.append(x)
        return x @ x

    for _ in range(3):
        with autocast(get_policy("bf16", ops={"tanh": "full"})):
            step(X)
    assert len(traces) == 1


def test_float32_copies_die_with_their_arrays():
    with autocast("bf16"):
        x = X.astype(jnp.bfloat16)
        before = len(jax.live_arrays())
        y = jnp.exp(x)
        alive = weakref.ref(y)
        del y
        assert alive() is None
        assert len(jax.live_arrays()) == before


def scoped(x, w):
    with jax.named_scope("body"):
        x = x @ w
        with jax.named_scope("head"):
            return jax.jit(jnp.matmul)(x, w)


def dot_dtypes(f, policy):
    dots = jaxprs.eqns(jaxprs.trace(autocast(policy)(f), X, W), "dot_general")
    return [eqn.invars[0].aval.dtype.name for eqn in dots]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_path_rules_match_named_scopes(name):
    policy = get_policy("bf16", modules={"outer/body": "fp16", "head": "f32"})
    f = jax.named_scope("outer")(TRANSFORMS[name](scoped))
    assert dot_dtypes(f, policy) == ["float16", "float32"]


def test_one_jitted_function_follows_the_rule_of_each_scope():
    shared = jax.jit(lambda x, w: x @ w)

    def f(x, w):
        return jax.named_scope("last")(shared)(shared(x, w), w)

    assert dot_dtypes(f, get_policy("bf16", modules={"last": "f32"})) == ["bfloat16", "float32"]


def test_a_rule_that_matches_nothing_warns():
    f = autocast(get_policy("bf16", modules={"haed": "f32", "body": "f32"}))(scoped)
    with pytest.warns(autoprec.AutocastWarning, match="rule for 'haed' matched nothing") as caught:
        f(X, W)
    assert caught[0].filename == __file__


def test_a_format_that_takes_no_matmul_warns():
    f = autocast(autoprec.FP8(min_size=9))(jnp.matmul)
    with pytest.warns(autoprec.AutocastWarning, match="No matmul ran in FP8.*too small"):
        f(X, W)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        jax.eval_shape(f, jnp.eye(9), jnp.eye(9))
        f(X, W)


def test_ordinary_use_does_not_warn():
    f = jax.jit(scoped)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):  # The second time, the jit's cache is warm.
            with autocast(get_policy("fp16", modules={"head": "f32"})):
                f(X, W)
                jax.eval_shape(f, X, X[:, :8])
        jax.jit(autocast("bf16")(scoped)).lower(X, W)


@pytest.mark.parametrize(
    "escape",
    [
        lambda f: jax.jit(f).lower(X, W),
        lambda f: jax.export.export(jax.jit(f))(X, W),
    ],
    ids=["lower", "export"],
)
def test_a_transformation_that_escapes_the_block_warns(escape):
    with (
        pytest.warns(autoprec.AutocastWarning, match="inside the transformation"),
        autocast("bf16"),
    ):
        escape(lambda x, w: x @ w)


def test_a_global_matmul_precision_warns():
    warns = pytest.warns(autoprec.AutocastWarning, match="leaves them all alone")
    with jax.default_matmul_precision("highest"), warns:
        assert jaxprs.matmul_dtypes(autocast("bf16")(jnp.matmul), X, W) == {"float32"}
