"""The DPO example, with a tiny random model."""

import importlib
import json
import re

import jax
import numpy as np
import pytest
from absl import flags

import autoprec
from tests.optional import nnx
from tests.training.test_finetune_llama import CONFIG, EXAMPLES, WORDS, save_model

PAIRS = [("the cat", "sat on a mat", "and"), ("a", "cat", "mat on the cat")]
LINES = [json.dumps({"prompt": p, "chosen": c, "rejected": r}) for p, c, r in PAIRS]


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = importlib.import_module("dpo_llama")
    monkeypatch.setattr(example, "FLAGS", flags.FlagValues())
    example.define_flags(example.FLAGS)
    example.FLAGS(["dpo", f"--model={tmp_path}", f"--pairs={tmp_path / 'pairs'}", "--context=8"])
    save_model(tmp_path)
    (tmp_path / "pairs").write_text("\n".join(LINES * 15))
    jax.config.update("jax_disable_most_optimizations", True)  # Compiling is most of the time.
    return example


def test_the_margin_starts_at_zero_and_rises(example, capsys):
    example.main(example.FLAGS(["dpo", "--steps=10", "--learning_rate=0.02"]))
    output = capsys.readouterr().out
    assert "3 pairs held out" in output  # So padding fills the batch, and must not count.
    steps, margins, accuracies = np.float64(re.findall(r"Step (\d+): \w+ (.+), .* (.+)%", output)).T
    assert steps.tolist() == [0, 4, 8, 10]
    assert margins[0] == 0
    assert (np.diff(margins) > 0).all()
    assert accuracies[-1] == 100


def test_the_loss_starts_at_log_2_and_is_that_of_the_paper(example, tmp_path):
    fields, weights, tokenizer = example.pretrained.read(tmp_path)
    llama = example.llama_model
    reference = llama.load(llama.read_config(fields), weights, np.float32)
    example.add_adapters(reference, 2, nnx.Rngs(0))
    (tmp_path / "pairs").write_text("\n".join([*LINES, LINES[0]]))  # The last is held out.
    batch = example.interleave(
        *(side.batch(2, 0, 0) for side in example.read_pairs(tokenizer, [7]))
    )
    loss = jax.jit(autoprec.autocast("f32")(example.dpo_loss))
    assert loss(reference, reference, batch, 0.5) == pytest.approx(np.log(2))

    model, rng = nnx.clone(reference), np.random.default_rng(0)
    adapters = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda x: np.float32(rng.normal(0, 0.3, x.shape)), adapters))
    forward = jax.jit(llama.Llama.__call__)

    def log_p(model, prompt, answer):
        tokens = [*map(WORDS.index, f"{prompt} {answer}".split()), 7]
        logits = np.float64(forward(model, np.int32([tokens + [0] * (8 - len(tokens))]))[0])
        p = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        return sum(np.log(p[i - 1, tokens[i]]) for i in range(len(prompt.split()), len(tokens)))

    def reward(prompt, answer):
        return 0.5 * (log_p(model, prompt, answer) - log_p(reference, prompt, answer))

    expected = np.mean([np.log1p(np.exp(reward(p, r) - reward(p, c))) for p, c, r in PAIRS])
    assert abs(expected - np.log(2)) > 0.01  # Far beyond the tolerance below.
    # Float32 rounds each sum of log-probabilities, which is about 10, by about 1e-6.
    assert loss(model, reference, batch, 0.5) == pytest.approx(expected, abs=1e-5)


def test_both_heads_are_chunked_at_the_default_sizes(example):
    llama = example.llama_model
    config = llama.read_config(CONFIG | {"vocab_size": 49152, "tie_word_embeddings": True})
    model = nnx.eval_shape(lambda: llama.Llama(config, nnx.Rngs(0)))
    shape = 2 * example.FLAGS["batch"].default, example.FLAGS["context"].default
    batch = example.Batch(*np.ones((4, *shape), np.int32))
    loss = autoprec.autocast("bf16")(example.dpo_loss)
    report = autoprec.explain(loss)(model, nnx.clone(model), batch, 0.1)
    assert "loss_head" in {x.name for x in report.rewrites}
    assert "loss_head" not in {x.name for x in report.declined + report.duplicates}
    program = jax.jit(loss).lower(model, nnx.clone(model), batch, 0.1).as_text()
    assert "{}x{}x49152x".format(*shape) not in program  # Neither model's whole logits.


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("the cat", '^Line 3 of .* is not JSON at column 1. Write one .*"chosen".*"rejected"'),
        ('{"prompt": "a", "chosen": "cat"}', '^Line 3 of .* has no "rejected" .* Write one'),
        ('{"prompt": "a", "chosen": "", "rejected": "a"}', '^Line 3 .* empty "chosen". Fill it'),
        (LINES[0].replace("and", "and " * 8), "on line 3. Pass --context=10, or --skip_long"),
    ],
)
def test_a_bad_pair_is_refused_with_its_line(example, tmp_path, line, message):
    (tmp_path / "pairs").write_text(f"{LINES[0]}\n\n{line}\n")
    with pytest.raises(SystemExit, match=message):
        example.main(["dpo"])
