"""Each recipe in docs/contributing.md takes one file, and a pass a line in the list."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

ROOT = pathlib.Path(__file__).parents[1]
TINYNET = """
class Module: ...

class Dense(Module):
    def __call__(self, x):
        return x @ x
"""
CHECK = """
import jax, jax.numpy as jnp, autoprec, tinynet

x = jnp.full((2, 2), 300, jnp.float32)
assert autoprec.autocast("wide_half")(jnp.matmul)(x, x)[0, 0] == 180000

with autoprec.autocast(autoprec.get_policy("fp16", modules={tinynet.Dense: "f32"})):
    assert tinynet.Dense()(x)[0, 0] == 180000 < (x @ x)[0, 0]

total = autoprec.autocast("bf16")(lambda x, w: (x @ w).sum(1))
assert "one column is enough" in str(autoprec.explain(total, argnums=None)(x, x + 1))
assert jax.jit(total)(x, x + 1)[0] == 361200
"""


def test_the_recipes_work(tmp_path):
    shutil.copytree(ROOT / "autoprec", tmp_path / "autoprec")
    page = (ROOT / "docs/contributing.md").read_text()
    files = re.findall(r"^```python (\S+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert len(files) == 3
    for path, code in [*files, ("tinynet.py", TINYNET)]:
        (tmp_path / path).write_text(code)
    passes = tmp_path / "autoprec/_passes/__init__.py"
    listed = passes.read_text().replace("    chains.recompute,", "    sum_first, chains.recompute,")
    passes.write_text(f"from autoprec._passes.sum_first import sum_first\n{listed}")
    command, env = [sys.executable, "-c", CHECK], {**os.environ, "PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
