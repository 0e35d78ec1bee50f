import itertools

import jax
import jax.numpy as jnp
import pytest

import autoprec
from autoprec._reports.audit import search

LAYERS = [(f"layer_{i}",) for i in range(64)]


@pytest.mark.parametrize(
    ("culprits", "most_runs"), [([], 1), ([0], 2), ([63], 21), ([3, 9, 40], 32)]
)
def test_finds_exactly_the_culprits_in_few_runs(culprits, most_runs):
    needed, runs = {LAYERS[i] for i in culprits}, set()

    def passes(choice):
        runs.add(frozenset(choice))
        return needed <= set(choice)

    assert set(search.fewest_layers(LAYERS, passes, try_bf16=False)) == needed
    assert len(runs) <= most_runs


def test_widens_each_layer_no_further_than_it_needs():
    def passes(choice):
        return choice.get(LAYERS[1]) == "f32" and LAYERS[2] in choice

    found = search.fewest_layers(LAYERS, passes, try_bf16=True)
    assert found == {LAYERS[1]: "f32", LAYERS[2]: "bf16"}
    assert search.fewest_layers(LAYERS, lambda choice: False, try_bf16=True) is None


def test_the_rules_change_the_chosen_layers_and_no_others():
    # The top level, a module with a matmul and children, a name that ends another, and a glob.
    paths = [(), ("a",), ("a", "b"), ("b",), ("c", "x[0]")]

    def model(x):
        for path in paths:
            x = (jax.named_call(jnp.dot, name="/".join(path)) if path else jnp.dot)(x, x)
            x = jnp.tanh(x)
        return x

    for wide in itertools.product(("bf16", "f32"), repeat=len(paths)):
        choice = {path: "f32" for path, format in zip(paths, wide, strict=True) if format == "f32"}
        policy = search.with_rules(autoprec.get_policy("bf16"), choice, paths, ruled=())
        report = autoprec.explain(model, policy, argnums=None)(jnp.ones((2, 2)))
        assert tuple(op.dtype for op in report.ops if op.is_matmul) == wide, policy
