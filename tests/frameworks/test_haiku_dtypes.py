"""`autoprec.transform`, and the dtypes of parameters and outputs."""

import inspect

import chex
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import jmp
import numpy as np
import pytest

import autoprec
from tests.frameworks.helpers import KEY, X, dtypes, matmuls, rules

pytestmark = pytest.mark.filterwarnings("error")


def two_linears(x):
    return hk.Linear(8, name="head")(hk.Linear(8)(x))


def stateful(x):
    return hk.BatchNorm(True, True, 0.9)(two_linears(x), is_training=True)


def multi(forward):
    return lambda: (forward, {"one": forward, "two": lambda x: 2 * forward(x)})


KINDS = {
    "transform": lambda: hk.transform(two_linears),
    "transform_with_state": lambda: hk.transform_with_state(stateful),
    "multi_transform": lambda: hk.multi_transform(multi(two_linears)),
    "multi_transform_with_state": lambda: hk.multi_transform_with_state(multi(stateful)),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("with_rng", [True, False])
def test_a_transformed_function_keeps_its_kind(kind, with_rng):
    plain = KINDS[kind]() if with_rng else hk.without_apply_rng(KINDS[kind]())
    model = autoprec.transform(plain, rules({"head": "f32"}, output_dtype="fp16"))
    assert type(model) is type(plain)
    variables = model.init(KEY, X)
    chex.assert_trees_all_equal(variables, plain.init(KEY, X), strict=True)

    has_state = kind.endswith("state")
    args = (*(variables if has_state else [variables]), *([KEY] if with_rng else []), X)
    for apply, original in zip(*map(jax.tree.leaves, (model.apply, plain.apply)), strict=True):
        assert inspect.signature(apply) == inspect.signature(original)
        assert matmuls(apply, *args) == "bf16 f32"
        out = jax.eval_shape(apply, *args)
        assert (out[0] if has_state else out).dtype == jnp.float16
        assert not has_state or dtypes(out[1]) == {"float32", "int32"}


@pytest.mark.parametrize("block", ["outside", "inside"])
def test_a_block_leaves_the_initial_state_as_it_is(block):
    cast = autoprec.autocast(rules({"head": "fp16"}))
    plain = hk.transform_with_state(stateful)
    init = cast(plain.init) if block == "outside" else hk.transform_with_state(cast(stateful)).init
    chex.assert_trees_all_equal(init(KEY, X), plain.init(KEY, X), strict=True)


def test_the_result_works_with_haikus_own_tools():
    model = hk.without_apply_rng(autoprec.transform_with_state(stateful, "bf16"))
    params, state = model.init(KEY, X)
    assert matmuls(lambda: model.apply(params=params, state=state, x=X)) == "bf16 bf16"
    assert "head" in hk.experimental.tabulate(autoprec.transform(two_linears, "bf16"))(X)


@pytest.mark.parametrize("model", [3, nn.Dense(2)])
def test_something_that_is_not_haiku_is_refused(model):
    with pytest.raises(TypeError, match=rf"{type(model).__name__} is neither.*autocast"):
        autoprec.transform(model, "bf16")


def test_a_misspelt_policy_fails_before_init():
    with pytest.raises(ValueError, match="bf61"):
        autoprec.transform_with_state(stateful, "bf61")


def product(shape, dtype):
    a = jax.random.normal(hk.next_rng_key(), shape, dtype)
    return jnp.tanh(a @ a.T) * 0.3


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_initialisers_run_as_written(wrap):
    def forward(x):
        x = x @ hk.get_parameter("w", (8, 8), init=product)
        x = x @ hk.get_state("s", (8, 8), init=product)
        return hk.Linear(8, w_init=product)(x)

    init = wrap(hk.transform_with_state(forward).init)
    expected = init(KEY, X)
    with autoprec.autocast(autoprec.get_policy("bf16", activation_dtype="bf16")):
        found = init(KEY, X)
    chex.assert_trees_all_equal(found, expected, strict=True)


def test_param_dtype_changes_storage_and_nothing_else():
    seen = []

    def forward(x):
        seen.append(hk.get_parameter("gain", (), init=jnp.ones).dtype)
        hk.get_parameter("steps", (), jnp.int32, init=jnp.zeros)
        hk.get_parameter("shift", (), float, init=jnp.zeros)
        return stateful(x)

    model = autoprec.transform_with_state(forward, "p=bf16,c=bf16")
    params, state = model.init(KEY, X)
    assert model.apply(params, state, None, X)[0].dtype == jnp.float32
    assert seen == [jnp.float32, jnp.float32]
    plain_params, plain_state = hk.transform_with_state(forward).init(KEY, X)
    expected = jmp.get_policy("bf16").cast_to_param(plain_params)
    chex.assert_trees_all_equal(params, expected, strict=True)
    assert dtypes(state) == dtypes(plain_state)


def test_param_dtype_gives_a_16_bit_model_float32_weights():
    x = X.astype(jnp.bfloat16)
    model = autoprec.transform_with_state(stateful, "p=f32,c=bf16")
    params, state = jax.eval_shape(model.init, KEY, x)
    assert dtypes(params) == {"float32"}
    assert jax.eval_shape(model.apply, params, state, None, x)[0].dtype == jnp.bfloat16


class Table(hk.Module):
    def __init__(self):
        super().__init__()
        self.w = hk.get_parameter("w", (8, 8), init=jnp.ones)

    def __call__(self, x):
        assert self.w.dtype == jnp.float32
        return x @ self.w


@pytest.mark.parametrize("rule", [Table, "table", "stack/table"])
def test_a_rule_has_its_own_param_dtype_even_in_a_constructor(rule):
    def forward(x):
        return hk.Linear(8)(hk.layer_stack(2, name="stack")(lambda x: Table()(x))(x))

    model = autoprec.transform(forward, rules({rule: "p=fp16,c=bf16"}))
    params = jax.eval_shape(model.init, KEY, X)
    assert dtypes(params["stack/table"]) == {"float16"}
    assert dtypes(params["linear"]) == {"float32"}
    assert jax.eval_shape(model.apply, params, None, X).dtype == jnp.float32


class Probe(hk.Module):
    """Records the dtypes that its own method and its child return."""

    def __call__(self, x, seen):
        x = self.inner(x, seen)
        seen.append(x.dtype.name)
        return x, jnp.arange(2)

    def inner(self, x, seen):
        x = hk.Linear(8)(x)
        seen.append(x.dtype.name)
        return x


def probe_dtypes(wrap):
    seen = []

    def forward(x):
        x, count = Probe()(x, seen)
        seen.append(x.dtype.name)
        assert count.dtype == jnp.int32
        return x

    plain = hk.transform(forward)
    params = jax.eval_shape(plain.init, KEY, X)
    seen.clear()
    out = jax.eval_shape(wrap(plain.apply), params, None, X)
    return [*seen, out.dtype.name]


def in_block(policy):
    def wrap(fn):
        def run(*args):
            with autoprec.autocast(policy):
                return fn(*args)

        return run

    return wrap


@pytest.mark.parametrize(
    ("wrap", "float32_count"),
    [
        (autoprec.autocast(rules({hk.Linear: "c=bf16,o=fp16"})), 0),
        (autoprec.autocast(rules({Probe: "c=bf16,o=fp16"})), 2),
        (in_block("c=bf16,o=fp16"), 2),
        (in_block(rules({Probe: "f32"}, output_dtype="fp16")), 2),
        (autoprec.autocast("c=bf16,o=fp16"), 3),
        (in_block("bf16"), 4),
    ],
)
def test_where_output_dtype_applies(wrap, float32_count):
    """The four places are the child, the module's own method, the module and the function."""
    assert probe_dtypes(wrap) == ["float32"] * float32_count + ["float16"] * (4 - float32_count)


def test_a_jit_tells_a_block_from_a_decorator():
    plain = hk.transform(lambda x: hk.Linear(8)(x).dtype.itemsize)
    params, apply = plain.init(KEY, X), jax.jit(plain.apply)
    assert in_block("c=bf16,o=bf16")(apply)(params, None, X) == 2
    assert autoprec.autocast("c=bf16,o=bf16")(apply)(params, None, X) == 4


def test_output_dtype_spares_lifted_parameters():
    inner = hk.transform(two_linears)
    seen = []
    outer = hk.transform(lambda x: seen.append(dtypes(hk.lift(inner.init)(KEY, x))))
    jax.eval_shape(in_block("p=f32,c=bf16,o=bf16")(outer.init), KEY, X)
    assert seen == [{"float32"}]


@pytest.mark.parametrize("policy", ["bf16", "p=bf16,c=bf16"])
def test_haikus_own_policies_keep_their_types(policy):
    def forward(x):
        return hk.nets.MLP([8], name="half")(hk.Linear(8)(x))

    plain, model = hk.transform(forward), autoprec.transform(forward, policy)
    hk.mixed_precision.set_policy(hk.nets.MLP, jmp.get_policy("p=f32,c=f16,o=f16"))
    try:
        expected, params = plain.init(KEY, X), model.init(KEY, X)
        out, plain_out = model.apply(params, None, X), plain.apply(expected, None, X)
    finally:
        hk.mixed_precision.clear_policy(hk.nets.MLP)
    name = "half/~/linear_0"
    chex.assert_trees_all_equal(params[name], expected[name], strict=True)
    assert out.dtype == jnp.float16
    np.testing.assert_allclose(out, plain_out, atol=0.03)  # bfloat16 rounding of values near 2.
