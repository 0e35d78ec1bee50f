"""The reports read the program that really runs, and name what the rewrites and rules did."""

import jax
import jax.numpy as jnp
from jax import lax

import autoprec
from tests.reports.models import line_of


def array(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def named(remarks):
    return {(remark.name, remark.module) for remark in remarks}


def convnet(w, x):
    for name in "first", "second":
        with jax.named_scope(name):
            x = jax.nn.relu(lax.conv(x, w, (1, 1), "SAME"))
            x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")  # pool
    return x.sum()


def test_explain_names_recompute_and_its_peepholes_in_each_layer():
    args = array(8, 8, 3, 3), array(2, 8, 16, 16)
    report = autoprec.explain(convnet, "bf16")(*args)
    assert {("pool_before_relu", "first"), ("pool_before_relu", "second")} < named(report.rewrites)
    pool = next(r for r in report.rewrites if r.name == "pool_before_relu")
    assert pool.source == line_of(convnet, "# pool")
    assert f"Rewrite pool_before_relu in first (test_rewrites.py:{pool.source[-2:]})" in str(report)
    off = autoprec.explain(convnet, autoprec.get_policy("bf16", recompute=False))(*args)
    assert off.rewrites == off.declined == off.duplicates == ()


def test_matmuls_that_share_a_trace_keep_their_own_lines():
    def model(w, x):
        x = jnp.tanh(x @ w)  # one
        return jnp.tanh(x @ w).sum()  # two

    step = jax.grad(autoprec.autocast("bf16")(jax.jit(model)))
    report = autoprec.explain(step)(array(8, 8), array(8, 8))
    one, two = (line_of(model, marker) for marker in ("# one", "# two"))
    assert [op.source for op in report.ops if op.is_matmul] == [one, two, two, two, one]


def test_explain_names_the_rule_by_use_of_each_matmul():
    def model(x, experts, table):
        with jax.named_scope("body"):
            x = jnp.tanh(x @ table)
        with jax.named_scope("router"):
            gates = lax.top_k(x @ experts, 2)[0]
        with jax.named_scope("head"):
            return gates.sum() + jax.nn.logsumexp(x @ table, 1).sum()

    args = array(64, 256), array(256, 8), array(256, 256)
    report = autoprec.explain(model, "bf16", argnums=None)(*args)
    matmuls = [(op.module, op.dtype, op.use) for op in report.ops if op.is_matmul]
    assert matmuls == [("body", "bf16", ""), ("router", "f32", "router"), ("head", "bf16", "sharp")]
    assert "Rule sharp in head" in str(report) and "Wide matmul in router" in str(report)
    assert not report.hazards
    off = autoprec.explain(model, autoprec.get_policy("bf16", by_use=False), argnums=None)(*args)
    assert {op.use for op in off.ops} == {""}


def test_a_rule_that_cannot_act_is_a_hazard():
    def model(x, w):
        h = x @ w
        return h @ w, h.astype(int)  # The second matmul has read the narrow copy by now.

    report = autoprec.explain(model, "bf16", argnums=None)(array(64, 64), array(64, 64))
    (hazard,) = report.hazards
    assert (hazard.kind, hazard.dtype, hazard.source) == ("index", "bf16", line_of(model, "astype"))
    assert hazard.reason in str(report)
