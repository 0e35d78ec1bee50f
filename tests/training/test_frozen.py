"""Parameters that are not trained cost nothing, and their gradients decide nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import autoprec
from tests.optional import nnx
from tests.training.helpers import assert_close, assert_same_bits, normal, regression, run, stepper

ADAM = optax.adam(0.1)
HEAD = {"base": False, "head": True}
BASE = {"base": True, "head": False}
FREEZERS = {
    "multi_transform": optax.multi_transform({False: optax.set_to_zero(), True: ADAM}, HEAD),
    "masked": optax.chain(optax.masked(optax.set_to_zero(), BASE), optax.masked(ADAM, HEAD)),
    "freeze": optax.chain(optax.freeze(BASE), optax.clip_by_global_norm(1.0), optax.sgd(0.1)),
}


def vectors(params):
    return jax.tree.map(lambda p: p.ndim == 1, params)


def size(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("multi_transform", {}),
        ("freeze", {"accumulate": 2}),
        ("trainable", {"trainable": HEAD, "accumulate": 2}),
    ],
)
def test_frozen_layers_cost_no_backward_pass(name, options):
    params = {"base": [jnp.eye(256)] * 8, "head": jnp.ones((256, 8))}

    @autoprec.autocast("bf16")
    def loss(p, x):
        for w in p["base"]:
            x = jnp.tanh(x @ w)
        return jnp.mean((x @ p["head"]) ** 2)

    def flops(tx):
        step = jax.jit(lambda p, state, x: tx.update(jax.grad(loss)(p, x), state, p))
        return step.lower(params, tx.init(params), jnp.ones((512, 256))).compile().cost_analysis()

    ours = autoprec.optimizer(FREEZERS.get(name, ADAM), "bf16", **options)
    plain = FREEZERS.get(name, FREEZERS["multi_transform"])
    assert flops(ours)["flops"] < 1.1 * flops(plain)["flops"]  # A backward pass would make it 3.


@pytest.mark.parametrize(
    ("name", "accumulate", "jit"),
    [("multi_transform", 1, True), ("masked", 2, True), ("freeze", 1, False), ("freeze", 2, False)],
)
def test_only_a_gradient_that_is_read_can_skip_a_step(name, accumulate, jit):
    inner, params = FREEZERS[name], {"base": jnp.ones(2), "head": jnp.ones(2)}
    tx = autoprec.optimizer(inner, "fp16", accumulate=accumulate)
    step, carry = jax.jit(stepper(tx)) if jit else stepper(tx), (params, tx.init(params))
    harmless = {"base": jnp.full(2, np.nan), "head": jnp.ones(2)}
    harmful = {"base": jnp.ones(2), "head": jnp.full(2, np.nan)}
    for grads in [harmless] * accumulate + [harmful] * accumulate:
        carry = step(carry, grads)
    assert_close(carry[0], jax.jit(stepper(inner))((params, inner.init(params)), harmless)[0])
    assert autoprec.stats(carry[1])[:3] == (2**14, 1, 1)


def test_a_frozen_gradient_that_clipping_reads_still_skips():
    tx = autoprec.optimizer(optax.chain(optax.clip_by_global_norm(1), FREEZERS["masked"]), "bf16")
    params, state = run(tx, {"base": 1.0, "head": 1.0}, {"base": [np.nan], "head": [1.0]})
    assert (params["head"], autoprec.stats(state).skipped) == (1, 1)


def test_an_optimizer_that_cannot_be_traced_still_skips():
    sign = optax.stateless(lambda g, _: jnp.float32(-1 if g > 0 else 1))
    tx = autoprec.optimizer(sign, "bf16")
    assert [tx.update(g, tx.init(0.0))[0] for g in (3.0, np.inf)] == [-1, 0]


@pytest.mark.parametrize("mask", [HEAD, vectors], ids=["prefix", "function"])
def test_trainable_equals_training_those_leaves_alone(mask):
    base = np.array([[-0.0, 1.0]], jnp.bfloat16), np.ones((1, 2), np.int8)
    params = {"base": base, "head": normal(1, 8, dtype=jnp.bfloat16)}
    grads = {"base": (np.full((4, 1, 2), np.nan),) * 2, "head": normal(2, 4, 8)}
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, weight_decay=0.5))
    options = {"accumulate": 2, "state_dtype": "bf16"}
    found, state = run(autoprec.optimizer(inner, "bf16", trainable=mask, **options), params, grads)
    head, alone = run(autoprec.optimizer(inner, "bf16", **options), params["head"], grads["head"])
    assert_same_bits(found, {"base": base, "head": head})
    assert size(state) == size(alone)


def test_frozen_leaves_need_no_params_and_no_gradients():
    tx = autoprec.optimizer(optax.sgd(1.0), "bf16", trainable=HEAD)
    params = {"base": jnp.ones(2, jnp.bfloat16), "head": jnp.ones(())}
    updates, _ = tx.update(params, tx.init(params))
    assert (updates["base"].tolist(), updates["head"]) == ([0, 0], -1)
    updates, _ = tx.update({"base": None, "head": 1.0}, tx.init(params), params)
    assert updates == {"base": None, "head": -1}


def test_a_line_search_sees_the_frozen_leaves_in_its_function():
    def loss_fn(p):
        return (p["head"] - p["base"]) ** 2

    search = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(8))
    tx, params = autoprec.optimizer(search, "bf16", trainable=HEAD), {"base": 3.0, "head": 0.0}

    @jax.jit
    def step(params):
        value, grad = jax.value_and_grad(loss_fn)(params)
        return stepper(tx)(
            (params, tx.init(params)), grad, value=value, grad=grad, value_fn=loss_fn
        )

    new, _ = step(params)
    assert_close(new, {"base": 3.0, "head": 0.8 * 6})  # A full step of 6 would not lower the loss.


def test_trainable_in_an_nnx_optimizer():
    model = nnx.Linear(2, 2, kernel_init=fixed, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    tx = autoprec.optimizer(optax.sgd(1.0, 0.9), "bf16", trainable=vectors)
    optimizer, kernel = nnx.Optimizer(model, tx, wrt=nnx.Param), model.kernel[...]
    grads = jax.tree.map(jnp.ones_like, nnx.state(model))
    nnx.jit(lambda optimizer, model: optimizer.update(model, grads))(optimizer, model)
    assert_same_bits((model.kernel[...], model.bias[...]), (kernel, -jnp.ones(2, jnp.bfloat16)))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"w": True}, "does not fit the parameters"),
        ({"w": "frozen", "b": True}, r"trainable\['w'\] is a str"),
        (nnx.LoRAParam, r"trainable is a \w+, where True or False"),
        ({"w": np.ones((8, 4), bool), "b": True}, "is a ndarray, where True or False"),
    ],
)
def test_a_bad_mask_is_refused(mask, message):
    with pytest.raises((TypeError, ValueError), match=message):
        autoprec.optimizer(ADAM, "bf16", trainable=mask).init(regression()[0])


def fixed(key, shape, dtype):
    return normal(0, *shape, dtype=dtype)


class Adapted(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        inits = dict.fromkeys(("kernel_init", "a_initializer", "b_initializer"), fixed)
        self.layer = nnx.LoRALinear(4, 4, lora_rank=2, **inits, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def loss(self, x, gain):
        return gain * jnp.tanh(self.dropout(self.norm(self.layer(x)))).mean(), x.sum()


@pytest.mark.parametrize(("with_gain", "parts"), [(False, 1), (True, 2)])
def test_diff_state_gives_nnxs_gradients_and_keeps_the_modules_state(with_gain, parts):
    argnums = nnx.DiffState(0, nnx.LoRAParam)
    argnums = (argnums, 2) if with_gain else argnums
    ours, theirs, x = Adapted(), Adapted(), normal(0, 8, 4)
    grad_fn = nnx.jit(nnx.value_and_grad(Adapted.loss, argnums=argnums, has_aux=True))
    results = [grad_fn(theirs, x[i::parts], 2.0) for i in range(parts)]
    (expected, _), expected_grads = jax.tree.map(lambda *xs: sum(xs) / parts, *results)

    tx = autoprec.optimizer(ADAM, "fp16")
    optimizer = nnx.Optimizer(ours, tx, wrt=nnx.LoRAParam)
    grad_fn = autoprec.value_and_grad(Adapted.loss, argnums, has_aux=True, microbatches=parts)
    (loss, _), grads = nnx.jit(lambda m, o: grad_fn(m, x, 2.0, opt_state=o))(ours, optimizer)
    assert jax.tree.structure(grads) == jax.tree.structure(expected_grads)
    assert_close((loss, grads), (expected, expected_grads))
    assert_close(*(nnx.state(model, (nnx.BatchStat, nnx.RngCount)) for model in (ours, theirs)))
    assert ours.dropout.rngs.count[...] == parts


def test_diff_state_at_a_negative_position():
    grad_fn = autoprec.value_and_grad(
        lambda x, layer: layer(x).sum(), nnx.DiffState(-1, nnx.LoRAParam)
    )
    state = autoprec.optimizer(ADAM, "bf16").init(0.0)
    _, grads = jax.eval_shape(lambda x: grad_fn(x, Adapted().layer, opt_state=state), jnp.ones(4))
    assert list(grads) == ["lora"]
