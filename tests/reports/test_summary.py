"""An explanation opens with its verdict, and fits two screens."""

import haiku as hk
import jax
import jax.numpy as jnp
import pytest

import autoprec
from autoprec._reports.explain.folding import fold
from tests.reports.test_explain import HALF, SQUARE, array, residual_bytes


def resnet():
    net = hk.transform_with_state(lambda x: hk.nets.ResNet50(10)(x, is_training=True).mean())
    x = array(2, 64, 64, 3)
    variables = jax.eval_shape(net.init, jax.random.key(0), x)
    return lambda p, s, x: net.apply(p, s, None, x)[0], *variables, x


def transformer():
    """32 layers, whose modules Haiku numbers as it does when they have no parent."""

    def forward(x):
        for _ in range(32):
            h = hk.RMSNorm(-1)(x)
            x += hk.MultiHeadAttention(2, 64, w_init=jnp.zeros)(h, h, h)
            x += hk.Linear(128)(jax.nn.silu(hk.Linear(256)(hk.RMSNorm(-1)(x))))
        return x.mean()

    net, x = hk.transform(forward), array(1, 2048, 128)
    return net.apply, jax.eval_shape(net.init, jax.random.key(0), x), None, x


def all_different():
    def loss(w, x):
        for name in (a + b for a in "abcdefgh" for b in "abcdefgh"):
            with jax.named_scope(name):
                x = jnp.tanh(jnp.dot(x, w, precision="highest" if name == "hh" else None))
        return x.sum()

    return loss, SQUARE, SQUARE


@pytest.mark.parametrize(
    ("model", "shown"),
    [
        (resnet, "res_net50/block_group_{0..3}/block_{0..5}/conv_{0..2} conv bf16"),
        (transformer, "Fused: attention in multi_head_attention"),
        (all_different, "hh dot f32"),
    ],
)
def test_it_fits_two_screens_in_any_terminal(model, shown, monkeypatch):
    fn, *args = model()
    report = autoprec.explain(fn, "bf16")(*args)
    text = str(report)
    lines = text.splitlines()
    assert len(lines) <= 100 and max(map(len, lines)) <= 240
    assert [x.split(":")[0] for x in lines[:5]] == ["Narrow", "Fused", "Memory", "Hazards", "Next"]
    assert shown in " ".join(text.split())
    monkeypatch.setenv("COLUMNS", "40")
    assert str(report) == text
    everything = {line.split()[0] for line in str(report.table()).splitlines() if line}
    assert {op.module for op in report.ops} - {""} <= everything


def mlp(w, x):
    return jax.nn.gelu(jax.nn.gelu(x @ w) @ w).sum()


def test_memory_is_set_beside_float32s():
    args = array(64, 64), array(1024, 64)
    plain = residual_bytes(mlp, *args)
    inside = autoprec.autocast("bf16")(mlp)
    for fn, policy in [(mlp, "bf16"), (inside, None), (jax.grad(inside), None)]:
        report = autoprec.explain(fn, policy)(*args)
        assert 0.99 * plain <= report.plain_saved_bytes <= plain  # Less values that nothing reads.
        assert f"in float32 ({report.saved_bytes / report.plain_saved_bytes:.2f} times)" in str(
            report
        )
    assert "without autocast" in str(autoprec.explain(mlp, "bf16")(HALF, HALF))
    assert autoprec.explain(mlp)(*args).plain_saved_bytes is None


def test_code_that_needs_its_policy_is_still_explained():
    def loss(w, x):
        return (x @ w.astype(autoprec.current_policy().compute_dtype)).sum()

    report = autoprec.explain(autoprec.autocast("bf16")(loss))(SQUARE, SQUARE)
    assert report.plain_saved_bytes is None and "without autocast are unknown" in str(report)


@pytest.mark.parametrize(
    ("policy", "advice"),
    [
        (None, "try explain(fn, 'bf16')"),
        ("f32", "try the policy 'bf16'"),
        ("fp16", "the loss scale"),
        ("bf16", "activation_dtype='bf16'"),
        (autoprec.Policy("bf16", ops={"dot_general": "full"}), "is wide"),
    ],
)
def test_the_next_thing_to_try(policy, advice):
    assert advice in str(autoprec.explain(mlp, policy)(SQUARE, SQUARE)).splitlines()[4]


def test_folding():
    paths = ["a_0/~/b", "a_2/~/b", "a_10/~/b", "a_1/~/b", "c/1/fc1", "c/1/fc2", "f.py:1", "f.py:2"]
    titles = ["a_{0..2,10}/b", "c/1/fc{1,2}", "f.py:1", "f.py:2"]
    assert [title for title, _ in fold(dict.fromkeys(paths))] == titles
