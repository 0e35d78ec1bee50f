"""One registration is all that a new framework needs."""

import sys
import types

import jax.numpy as jnp

import autoprec
from autoprec._frameworks import registry


def test_a_registered_framework_gets_rules_and_paths(monkeypatch):
    class Module:
        pass

    class Dense(Module):
        __module__ = "toy"

        def __call__(self, x):
            return x @ x

    class Net(Module):
        def __init__(self):
            self.body, self.head = Dense(), Dense()

        def __call__(self, x):
            return self.head(self.body(x))

    monkeypatch.setitem(sys.modules, "toy", types.SimpleNamespace(Module=Module, Dense=Dense))
    framework = registry.Framework("toy", is_layer=lambda cls: True)
    registry.register(framework)
    try:
        policy = autoprec.get_policy("bf16", modules={Dense: "fp16"})
        report = autoprec.audit(Net(), policy, tolerance=0.01)(jnp.full((2, 2), 20.0))
        assert [(m.module, m.format) for m in report.matmuls] == [
            ("body", "fp16"),
            ("head", "fp16"),
        ]
        assert "modules={'head': 'f32', Dense: 'fp16'}" in str(report)
    finally:
        registry.FRAMEWORKS.remove(framework)
