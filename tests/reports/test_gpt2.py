"""Runs the GPT-2 example on a tiny random checkpoint, laid out as the published ones are."""

import json
import os
import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

ROOT = pathlib.Path(__file__).parents[2]
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "slept"]
WIDTH, HEADS, CONTEXT = 8, 2, 8
# One row's worth, repeated, so that every batch is the same wherever it is drawn from.
ROW = [0, 1, 2, 3, 4, 5, 6, 7, 0]


@pytest.fixture
def weights(tmp_path):
    shapes = {"wte.weight": (len(WORDS), WIDTH), "wpe.weight": (CONTEXT, WIDTH)}
    for norm in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        shapes |= {f"{norm}.weight": (WIDTH,), f"{norm}.bias": (WIDTH,)}
    layers = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for name, (m, n) in layers.items():
        shapes |= {f"h.0.{name}.weight": (m * WIDTH, n * WIDTH), f"h.0.{name}.bias": (n * WIDTH,)}
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    # As in the real model, the logits share a large offset, which bf16 cannot afford.
    weights["wte.weight"][:, 0], weights["ln_f.bias"][0] = 10, -30
    stored = {f"transformer.{name}": value for name, value in weights.items()}
    stored["transformer.h.0.attn.bias"] = np.tri(CONTEXT, dtype=np.float32)
    safetensors.numpy.save_file(stored, tmp_path / "model.safetensors")

    config = {"model_type": "gpt2", "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5}
    config |= {"vocab_size": len(WORDS), "n_positions": CONTEXT, "n_embd": WIDTH, "n_head": HEADS}
    (tmp_path / "config.json").write_text(json.dumps({**config, "n_layer": 1}))
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "the"}
    tokenizer = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "Whitespace"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "text.txt").write_text(" ".join(WORDS[i] for i in ROW * 4))
    return {name: value.astype(np.float64) for name, value in weights.items()}


def numpy_perplexity(w):
    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(x, name):
        return x @ w[f"h.0.{name}.weight"] + w[f"h.0.{name}.bias"]

    def softmax(x):
        x = np.exp(x - x.max(-1, keepdims=True))
        return x / x.sum(-1, keepdims=True)

    x = w["wte.weight"][ROW[:-1]] + w["wpe.weight"]
    qkv = dense(norm(x, "h.0.ln_1"), "attn.c_attn").reshape(CONTEXT, 3, HEADS, -1)
    q, k, v = qkv.transpose(1, 2, 0, 3)
    scores = np.where(np.tri(CONTEXT), q @ k.mT / np.sqrt(WIDTH / HEADS), -np.inf)
    x = x + dense(np.hstack(softmax(scores) @ v), "attn.c_proj")
    h = dense(norm(x, "h.0.ln_2"), "mlp.c_fc")
    x = x + dense(h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))), "mlp.c_proj")
    probabilities = softmax(norm(x, "ln_f") @ w["wte.weight"].T)
    return np.exp(-np.log(probabilities[np.arange(CONTEXT), ROW[1:]]).mean())


def run(folder, *flags):
    command = [sys.executable, ROOT / "examples/gpt2_perplexity.py", f"--model={folder}"]
    command += [f"--text={folder}/text.txt", f"--context={CONTEXT}", "--batch=1", *flags]
    env = {**os.environ, "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=env)


def test_scores_a_local_checkpoint_and_mends_bf16(tmp_path, weights):
    result = run(tmp_path, "--tokens=8", "--policies=bf16")
    assert result.returncode == 0, result.stderr
    rows = re.findall(r"^(.+?) +([\d.]+) +[+-][\d.]+% +[\d.]+$", result.stdout, re.MULTILINE)
    found = {name: float(value) for name, value in rows}
    expected = numpy_perplexity(weights)
    assert found["f32"] == pytest.approx(expected, rel=2e-4)  # It prints three decimals.
    assert found["bf16"] != pytest.approx(expected, rel=0.005)
    assert found["bf16, audited"] == pytest.approx(expected, rel=0.005)
    assert "'lm_head': 'f32'" in result.stdout and "all weights in float16" in found


def test_an_incomplete_folder_gets_one_line(tmp_path, weights):
    (tmp_path / "tokenizer.json").unlink()
    result = run(tmp_path)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "has no tokenizer.json" in result.stderr.splitlines()[-1]
