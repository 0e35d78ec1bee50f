"""The Llama example, with a tiny random model, on the tests' four devices."""

import importlib
import json
import pathlib
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from absl import flags

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "slept"]
CONFIG = {
    "model_type": "llama",
    "vocab_size": 8,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 0.01,
    "rope_parameters": {"rope_type": "default", "rope_theta": 7.0},
}
LAYER = {
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (16,)),
    **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (16, 16)),
    **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (8, 16)),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (12, 16)),
    "mlp.down_proj": (16, 12),
}
SHAPES = {
    **{f"model.layers.0.{name}": shape for name, shape in LAYER.items()},
    **{"model.embed_tokens": (8, 16), "model.norm": (16,), "lm_head": (8, 16)},
}


def save_model(folder, shapes=SHAPES, **config):
    rng = np.random.RandomState(0)
    weights = {
        f"{name}.weight": (rng.normal(len(shape) == 1, 0.3, shape)).astype(jnp.bfloat16)
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    words = {"type": "WordLevel", "vocab": {w: i for i, w in enumerate(WORDS)}, "unk_token": "a"}
    cut = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    tokenizer = {"model": words, "pre_tokenizer": {"type": "Whitespace"}, "truncation": cut}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", **tokenizer}))


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("finetune_llama")


@pytest.fixture
def finetune(example, monkeypatch, tmp_path, capsys):
    def run(*arguments):
        monkeypatch.setattr(example, "FLAGS", flags.FlagValues())
        example.define_flags(example.FLAGS)
        files = [f"--model={tmp_path}", f"--text={tmp_path / 'text'}"]
        example.main(example.FLAGS(["finetune", *files, "--context=8", "--rank=2", *arguments]))
        return capsys.readouterr().out

    save_model(tmp_path)
    (tmp_path / "text").write_text(" ".join(WORDS * 20))
    return run


def test_the_logits_are_those_of_transformers(example, tmp_path):
    # The last position's, from LlamaForCausalLM in float32, in transformers 5.27.
    expected = [-1.64781, 1.06972, 0.67435, 0.45773, -1.3059, -0.99571, -2.07502, 0.89265]
    save_model(tmp_path)
    fields, weights, _ = example.pretrained.read(tmp_path)
    llama = example.llama_model
    model = llama.load(llama.read_config(fields), weights, np.float32)
    logits = jax.jit(llama.Llama.__call__)(model, np.int32([[3, 1, 4, 1, 5, 2]]))
    np.testing.assert_allclose(logits[0, -1], expected, atol=2e-5)  # They have five decimals.


def test_it_learns_and_an_interrupted_run_resumes_to_the_same_result(finetune, tmp_path):
    options = ["--steps=30", "--learning_rate=0.05", "--microbatches=2", "--sample=4"]
    options += [f"--checkpoint_dir={tmp_path / 'run'}"]
    whole = finetune(*options)
    assert "Using --batch=8" in whole
    assert "Policy('bf16') on 4 x cpu" in whole
    before, after = map(float, re.findall(r"Held-out loss \w+ (\S+)", whole))
    assert after < 0.5 < 2 < before
    assert whole.splitlines()[-1].split()[:-4] == WORDS * 2  # The prompt, before the sample.

    shutil.rmtree(tmp_path / "run" / "30")  # As if it had been killed before its last save.
    assert finetune(*options) == whole.replace("Compiling", "Resuming after step 20.\nCompiling")

    (tmp_path / "text").write_text(" ".join(WORDS * 21))
    with pytest.raises(SystemExit, match="differs from this run in the text"):
        finetune(*options)


def test_the_sample_continues_the_prompt(example):
    counter = jax.tree_util.Partial(lambda tokens: 100 * jax.nn.one_hot(tokens + 1, 8))
    assert example.sample(counter, "bf16", [5, 1], length=3, seed=0) == [5, 1, 2, 3, 4]


def test_each_device_holds_a_slice_of_a_matrix(example):
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    shapes = (8, 4), (6, 8), (20, 4), (8,)
    arrays = [example.shard(mesh, None, 20, np.ones(shape)) for shape in shapes]
    assert [x.addressable_data(0).shape for x in arrays] == [(2, 4), *shapes[1:]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "needs model_type='llama', and got 'gpt2'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "needs rope_type='default'"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"num_hidden_layers": 2}, r"no layers\.1\."),
        ({"intermediate_size": 16}, "down_proj.weight does not have the shape"),
        ({"shapes": SHAPES | {"model.gate": (4,)}}, "no place for the model's gate"),
        ({"vocab_size": 7}, "tokenizer has more"),
        ({"max_position_embeddings": 4}, "more than the model's 4"),
    ],
)
def test_a_model_that_would_be_misread_is_refused(finetune, tmp_path, change, message):
    save_model(tmp_path, **change)
    with pytest.raises(SystemExit, match=message):
        finetune()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_half_a_file_is_refused(finetune, tmp_path, name):
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:99])
    with pytest.raises(SystemExit, match=rf"^Cannot read .*{name}: .*again\.$"):
        finetune()
