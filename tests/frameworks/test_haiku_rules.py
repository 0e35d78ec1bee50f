"""Which Haiku modules a rule selects."""

import threading

import haiku as hk
import jax
import jax.numpy as jnp
import jmp
import pytest

import autoprec
from tests import jaxprs
from tests.frameworks.helpers import KEY, X, dtypes, matmuls, rules

pytestmark = pytest.mark.filterwarnings("error")


class Wide(hk.Linear):
    pass


class Net(hk.Module):
    """Four matmuls: net/~/mlp/~/linear_0, net/~/mlp/~/linear_1, net/wide, net/~decode/head."""

    def __init__(self):
        super().__init__()
        self.mlp = hk.nets.MLP([8, 8])

    def __call__(self, x):
        return self.decode(Wide(8)(self.mlp(x)))

    def decode(self, x):
        return hk.Linear(8, name="head")(x)


def under(policy, forward, x=X):
    model = autoprec.transform(forward, policy)
    return matmuls(model.apply, jax.eval_shape(model.init, KEY, x), None, x)


@pytest.mark.parametrize(
    ("modules", "expected"),
    [
        ({}, "bf16 bf16 bf16 bf16"),
        ({Wide: "f32"}, "bf16 bf16 f32 bf16"),
        ({hk.Linear: "fp16"}, "fp16 fp16 fp16 fp16"),
        ({hk.Linear: "fp16", Wide: "f32"}, "fp16 fp16 f32 fp16"),
        ({hk.Linear: "fp16", "head": "f32"}, "fp16 fp16 fp16 f32"),
        ({hk.nets.MLP: "fp16", "linear_1": "f32"}, "fp16 f32 bf16 bf16"),
        ({"net": "f32", hk.nets.MLP: "fp16"}, "fp16 fp16 f32 f32"),
        ({"net/~/mlp/~/linear_0": "f32"}, "f32 bf16 bf16 bf16"),
        ({"net/mlp/linear_0": "f32", hk.Linear: "fp16"}, "f32 fp16 fp16 fp16"),
        ({"linear_*": "f32"}, "f32 f32 bf16 bf16"),
        ({"net/~decode/head": "f32"}, "bf16 bf16 bf16 f32"),
    ],
)
def test_rules_select_modules(modules, expected):
    assert under(rules(modules), lambda x: Net()(x)) == expected


def two_linears(x):
    return hk.Linear(8, name="head")(hk.Linear(8)(x))


def test_a_path_rule_selects_the_last_of_two_linears():
    model = autoprec.transform(two_linears, rules({"head": "f32"}))
    params = model.init(KEY, X)
    assert matmuls(model.apply, params, None, X) == "bf16 f32"
    gradient = jax.grad(lambda params, x: model.apply(params, None, x).sum(), argnums=(0, 1))
    assert sorted(matmuls(gradient, params, X).split()) == 3 * ["bf16"] + 2 * ["f32"]

    with hk.mixed_precision.push_policy(hk.Linear, jmp.get_policy("p=f32,c=bf16,o=f32")):
        assert matmuls(hk.transform(two_linears).apply, params, None, X) == "bf16 bf16"


@pytest.mark.parametrize("rule", ["haed", "ead", hk.Conv2D])
def test_a_rule_that_matches_nothing_warns(rule):
    with pytest.warns(UserWarning, match=getattr(rule, "__name__", rule)):
        assert under(rules({rule: "f32"}), two_linears) == "bf16 bf16"


def test_a_rule_covers_children_that_are_called_directly():
    def forward(x):
        with hk.name_scope("scope"):
            scoped = hk.Linear(8)
        return hk.Linear(8)(scoped(hk.nets.MLP([8]).layers[0](x)))

    assert under(rules({"mlp": "f32", "scope": "fp16"}), forward) == "f32 fp16 bf16"


def _scan(f, x):
    if hk.running_init():
        return f(x)
    return hk.scan(lambda x, _: (f(x), None), x, None, length=2)[0]


def _while(f, x):
    def step(x):
        return jnp.tanh(f(x))

    return step(x) if hk.running_init() else hk.while_loop(lambda x: x.sum() < 1, step, x)


TRANSFORMATIONS = {
    "scan": _scan,
    "while_loop": _while,
    "remat": lambda f, x: hk.remat(f)(x),
    "vmap": lambda f, x: hk.vmap(f, split_rng=False)(x[None])[0],
    "cond": lambda f, x: f(x) if hk.running_init() else hk.cond(x[0, 0] > 0, f, jnp.sin, x),
    "layer_stack": lambda f, x: hk.layer_stack(2)(f)(x),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.parametrize("modules", [{"head": "f32"}, {"linear": "bf16", hk.Linear: "f32"}])
def test_rules_hold_inside_haikus_transformations(name, modules):
    with hk.config.context(check_jax_usage=True):
        found = under(rules(modules), lambda x: TRANSFORMATIONS[name](two_linears, x))
    assert found == "bf16 f32"


@pytest.mark.parametrize(
    ("rule", "expected"),
    [("first", "f32 f32 bf16 bf16 bf16"), ("second/head", "bf16 bf16 bf16 f32 bf16")],
)
def test_layer_stacks_have_the_paths_of_their_parameters(rule, expected):
    def forward(x):
        x = hk.layer_stack(2, name="first")(two_linears)(x)
        x = hk.layer_stack(2, name="second")(two_linears)(x)
        return hk.Linear(8, name="head")(x)

    assert "second/head" in jax.eval_shape(hk.transform(forward).init, KEY, X)
    assert under(rules({rule: "f32"}), forward) == expected


def test_the_block_works_outside_and_inside_transform():
    policy = rules({"head": "f32"})
    plain = hk.transform(two_linears)
    params = plain.init(KEY, X)

    def outside(params):
        with autoprec.autocast(policy):
            return plain.apply(params, None, X)

    def inside(x):
        with autoprec.autocast(policy):
            x = two_linears(x)
        return x @ x.T

    assert matmuls(outside, params) == "bf16 f32"
    assert matmuls(hk.transform(inside).apply, params, None, X) == "bf16 f32 f32"
    assert (outside(params) != plain.apply(params, None, X)).any()


def test_a_warm_jit_follows_class_rules_and_reverts():
    plain = hk.transform(lambda x: Net()(x))
    params = jax.eval_shape(plain.init, KEY, X)
    apply = jax.jit(plain.apply)
    assert matmuls(apply, params, None, X) == "f32 f32 f32 f32"
    wrapped = autoprec.autocast(rules({Wide: "fp16"}))(apply)
    assert matmuls(wrapped, params, None, X) == "bf16 bf16 fp16 bf16"
    assert matmuls(apply, params, None, X) == "f32 f32 f32 f32"


def test_modules_are_cast_in_a_trace_that_starts_inside_the_block():
    plain = hk.transform(two_linears)
    params = jax.eval_shape(plain.init, KEY, X)
    with autoprec.autocast(rules({"head": "fp16"})):
        assert matmuls(plain.apply, params, None, X) == "bf16 fp16"


def test_a_disabled_region_ignores_rules():
    def forward(x):
        with autoprec.autocast(enabled=False):
            x = hk.Linear(8)(x)
        return hk.Linear(8)(x)

    assert under(rules({hk.Linear: "fp16"}), forward) == "f32 fp16"


def test_an_exception_leaves_no_interceptor_behind():
    model = hk.transform(lambda x: hk.Linear(8)(x))
    with pytest.raises(ValueError, match="scalar"), autoprec.autocast("p=bf16,c=bf16"):
        model.init(KEY, jnp.ones(()))
    assert dtypes(model.init(KEY, X)) == {"float32"}
    with autoprec.autocast("p=bf16,c=bf16"):
        assert dtypes(model.init(KEY, X)) == {"bfloat16"}


def test_other_threads_are_not_intercepted():
    found = []
    model = hk.transform(two_linears)
    thread = threading.Thread(target=lambda: found.append(dtypes(model.init(KEY, X))))
    with autoprec.autocast("p=bf16,c=bf16"):
        thread.start()
        thread.join()
    assert found == [{"float32"}]


def test_lstm_with_its_float32_zero_state():
    def forward(xs):
        core = hk.LSTM(8)
        return hk.dynamic_unroll(core, xs, core.initial_state(4))[0].sum()

    xs = jnp.ones((3, 4, 8))
    params = jax.eval_shape(hk.transform(forward).init, KEY, xs)
    model = autoprec.transform(forward, "bf16")
    assert jaxprs.matmul_dtypes(jax.grad(model.apply), params, None, xs) == {"bfloat16"}

    # Casting the weights and inputs by hand achieves nothing: the state promotes them again.
    def naive(params, xs):
        params, xs = jmp.get_policy("bf16").cast_to_compute((params, xs))
        return hk.transform(forward).apply(params, None, xs)

    assert "float32" in jaxprs.matmul_dtypes(naive, params, xs)
