"""An audit of a deep model: its verdict, its length, its budget and its absolute tolerance."""

import itertools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import autoprec
from tests.reports import models
from tests.reports.models import BAD, X, relative_error
from tests.reports.test_audit import gradient, pasted

W = models.WEIGHTS[0]


def kinds(report, needs_action):
    return [finding.kind for finding in report.findings if finding.needs_action == needs_action]


@pytest.fixture(scope="module")
def deep():
    """Two hundred matmuls, of which one overflows."""
    weights, _, gains = models.arguments()
    gains = np.tile(gains[:10], (20, 1, 1))
    gains[13, 4] = 1e6, 1e-6

    def model(weights, x):
        for i in range(20):
            with jax.named_scope(f"block_{i}"):
                x = x * models.scanned(weights, x, gains[i]) ** -0.5
        return x

    return autoprec.audit(model, "fp16", progress=False)(weights[:10], X)


def test_a_deep_report_leads_with_its_verdict_and_fits_a_screen(deep):
    lines = str(deep).splitlines()
    assert lines[0].startswith("Policy('fp16') needs action") and "overflow" in lines[1]
    assert len(lines) <= 24
    rows = [line.split() for line in lines if line.startswith("block_")]
    assert (rows[0][0], [row[-1] for row in rows]) == (
        "block_13/layer[4]",
        ["widen"] + ["none"] * 9,
    )
    everything = [line.split()[0] for line in str(deep.table()).splitlines()[3:]]
    assert everything == [f"block_{i}/layer[{j}]" for i in range(20) for j in range(10)]
    assert deep.table()._repr_html_().count("block_") == 200


def test_a_deep_plot_fits_a_screen_and_names_the_worst_row(deep):
    figure = deep.plot()
    (axis,) = figure.axes
    assert figure.get_figheight() <= 7.5 and len(axis.lines) == 200
    figure.draw_without_rendering()
    labels = axis.get_yticklabels()
    assert "block_13/layer[4]  fp16" in [label.get_text() for label in labels]
    boxes = [label.get_window_extent() for label in labels]
    assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))


def test_a_head_that_loses_only_negligible_gradients_needs_no_action():
    table = np.random.default_rng(0).normal(0, 4, (8, 512)).astype(np.float32)

    def loss(table, x):
        with jax.named_scope("head"):
            return -jax.nn.log_softmax(x @ table)[:, 0].mean()

    report = autoprec.audit(loss, "fp16")(table, X)
    assert report.matmuls[0].underflow > 0.8
    assert relative_error(gradient(loss, "fp16", (table, X)), jax.grad(loss)(table, X)) < 0.01
    assert not report.needs_action and "underflow" in kinds(report, False)
    assert str(report).startswith("Policy('fp16') needs no action.")


def test_a_layer_that_loses_its_gradient_needs_a_scale_however_small_it_is():
    report = autoprec.audit(models.scanned, "fp16")(*models.arguments(after=1e-7))
    assert report.gradient_error < 0.01 and kinds(report, True) == ["underflow"]
    assert [m.action for m in report.matmuls] == ["scale" * (i == BAD) for i in range(12)]
    assert "use a loss scale of 2**" in str(report).splitlines()[0]


def test_recommends_only_the_scale_of_the_policy_that_it_returns():
    def loss(w, x):
        with jax.named_scope("sound"):
            x = x @ w
        with jax.named_scope("spoilt"):  # Its huge gradients hold the scale down while in fp16.
            return jnp.mean(((x * 1e-7) @ (w * 1e7)) ** 2)

    args = W, X
    alone = autoprec.audit(loss, "fp16")(*args)
    report = autoprec.audit(loss, "fp16", tolerance=0.01)(*args)
    assert alone.recommended_scale < 1 < report.recommended_scale == report.policy_scale
    assert "2**" not in str(alone)  # No scale mends a forward pass.
    assert set(re.findall(r"2\*\*(-?\d+)", str(report))) == {f"{np.log2(report.policy_scale):.0f}"}
    mended = gradient(loss, report.policy, args, report.recommended_scale)
    assert relative_error(mended, gradient(loss, None, args)) <= 0.01


def log_probabilities(table, x):
    with jax.named_scope("body"):
        x = x + 0.01 * x @ W
    with jax.named_scope("head"):
        return jax.nn.log_softmax(jnp.where(np.arange(8) < 7, x @ table, -jnp.inf))


def with_a_loss(table, x):
    return -(found := log_probabilities(table, x))[:, 0].mean(), found


@pytest.mark.parametrize("model", [log_probabilities, with_a_loss])
def test_an_absolute_tolerance_bounds_every_number_returned(model):
    def nats_off(policy):
        found, expected = (
            jax.tree.leaves(fn(20 * W, X))[-1][:, :7]
            for fn in (jax.jit(autoprec.autocast(policy)(model)), model)
        )
        return float(abs(found - expected).max())

    approved = autoprec.audit(model, "bf16", tolerance=0.05)(20 * W, X)
    assert approved.policy == approved.audited_policy and nats_off("bf16") > 0.05
    # XLA:CPU skips some roundings under jit, so the two agree only roughly.
    assert approved.absolute_error == pytest.approx(nats_off("bf16"), rel=0.6)
    report = autoprec.audit(model, "bf16", absolute_tolerance=0.02)(20 * W, X)
    assert report.needs_action and pasted(report).modules == (("head", "f32"),)
    assert nats_off(report.policy) <= 0.02 and report.policy_absolute_error <= 0.02


@pytest.fixture
def seconds(monkeypatch):
    """Makes each trace of a function take ten seconds, and nothing else take any."""
    now = [0.0]
    monkeypatch.setattr(
        "autoprec._reports.audit.clock.time", types.SimpleNamespace(monotonic=lambda: now[0])
    )

    def slowed(fn):
        def slow(*args):
            now[0] += 10
            return fn(*args)

        return slow

    return slowed


def test_a_search_says_what_it_is_doing_and_returns_its_best_when_time_is_up(seconds, capsys):
    def model(w, x):
        for i in range(8):
            with jax.named_scope(f"layer_{i}"):
                x = x + jnp.tanh((x * (1e6 if i < 3 else 1)) @ w * 1e-7)
        return x

    widened = []
    for budget in (1, 35, None):
        report = autoprec.audit(seconds(model), "fp16", tolerance=1e-3, time_budget=budget)(W, X)
        assert report.timed_out == ("ran out of time" in str(report)) == (budget is not None)
        assert relative_error(autoprec.autocast(report.policy)(model)(W, X), model(W, X)) <= 1e-3
        widened.append(sum(matmul.action == "widen" for matmul in report.matmuls))
    assert widened == [8, 4, 3]
    out, err = capsys.readouterr()
    assert not out and re.search(r"audit, \d+ s: policy 4 widens 4 of 8 layers", err)

    autoprec.audit(seconds(jnp.matmul), "fp16", progress=False)(W, X)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"absolute_tolerance": -1}, ValueError, "absolute_tolerance=-1"),
        ({"tolerance": 0.1, "time_budget": "1m"}, TypeError, "time_budget='1m'"),
        ({"time_budget": 60}, ValueError, "Pass tolerance"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        autoprec.audit(jnp.matmul, "fp16", **options)


@pytest.mark.parametrize("policy", ["fp16", "bf16"])
def test_a_loss_with_a_gradient_penalty_is_a_loss(policy):
    def loss(w, x):
        def critic(x):
            return jnp.tanh(jnp.tanh(x @ w) @ w).sum()

        return 1e-8 * (critic(x) + (jax.grad(critic)(x) ** 2).mean()), x

    w, x = jax.random.normal(jax.random.key(0), (2, 32, 32)) / 4
    report = autoprec.audit(loss, policy)(w, x)
    assert "audit the loss" not in str(report)
    assert report.needs_action == ("use a loss scale of 2**" in str(report)) == (policy == "fp16")

    tx = autoprec.optimizer(optax.sgd(1), policy, loss_scale=report.recommended_scale)
    grad_fn = autoprec.value_and_grad(autoprec.autocast(policy)(loss), has_aux=True)
    ours = grad_fn(w, x, opt_state=tx.init(w))[1]
    exact = jax.grad(loss, has_aux=True)(w, x)[0]
    error = np.linalg.norm(ours - exact) / np.linalg.norm(exact)
    assert 0.5 < report.scaled_gradient_error / error < 2  # Eager code rounds in other places.


def test_a_step_is_not_taken_for_a_loss():
    step = jax.value_and_grad(lambda w, x: jnp.tanh(x @ w).sum())
    report = autoprec.audit(step, "bf16")(*jnp.ones((2, 8, 8)) / 8)
    assert report.gradient_error is None and "audit the loss" in str(report)
