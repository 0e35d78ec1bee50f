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
    "eos_token_id": 7,
    "rope_parameters": {"rope_type": "default", "rope_theta": 7.0},
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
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
    def run(*arguments, data="text"):
        monkeypatch.setattr(example, "FLAGS", flags.FlagValues())
        example.define_flags(example.FLAGS)
        files = [f"--model={tmp_path}", f"--{data}={tmp_path / data}"]
        example.main(example.FLAGS(["finetune", *files, "--context=8", "--rank=2", *arguments]))
        return capsys.readouterr().out

    save_model(tmp_path)
    (tmp_path / "text").write_text(" ".join(WORDS * 20))
    return run


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [  # The last position's, from LlamaForCausalLM in float32, in transformers 5.27.
        (None, [-1.64781, 1.06972, 0.67435, 0.45773, -1.3059, -0.99571, -2.07502, 0.89265]),
        (
            LLAMA3 | {"original_max_position_embeddings": 20},
            [-1.47972, 1.28303, 0.81336, -0.34503, -0.88581, -1.01344, -2.06069, 0.70196],
        ),
    ],
)
def test_the_logits_are_those_of_transformers(example, tmp_path, scaling, expected):
    save_model(tmp_path, rope_scaling=scaling)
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


def test_it_learns_on_a_4_bit_base(finetune, tmp_path):
    wider = {name: tuple(4 * n for n in shape) for name, shape in SHAPES.items()}
    wider |= dict.fromkeys(("model.embed_tokens", "lm_head"), (8, 64))
    save_model(tmp_path, wider, hidden_size=64, intermediate_size=48)
    options = ["--base=int4", "--recompute_layers", "--state_dtype=int8", "--microbatches=2"]
    output = finetune(*options, "--steps=30", "--learning_rate=0.02", "--sample=2", "--rank=64")
    before, after = map(float, re.findall(r"Held-out loss \w+ (\S+)", output))
    assert after < 0.5 < 2 < before
    with pytest.raises(SystemExit, match="--base stores weights for 16-bit"):
        finetune("--base=nf4", "--precision=f32")


def test_it_learns_packed_answers_and_its_sample_ends_with_one(finetune, tmp_path):
    pairs = [("the cat", "sat on a mat"), ("a", "cat"), ("a cat and", "the mat")] * 10
    lines = [json.dumps({"prompt": prompt, "answer": answer}) for prompt, answer in pairs]
    lines.insert(1, json.dumps({"prompt": "cat " * 8, "answer": "sat"}))
    (tmp_path / "examples").write_text("\r\n".join(lines), "utf-8-sig")
    options = ["--steps=30", "--learning_rate=0.05", "--pack", "--skip_long"]
    output = finetune(*options, data="examples")
    assert "too short for 1 of 31 examples, on line 2. Leaving them out." in output
    assert "27 examples to train on, 3 held out. An epoch is 18 sequences" in output
    before, after = map(float, re.findall(r"Held-out loss \w+ (\S+)", output))
    assert after < 0.5 < 2 < before
    assert output.splitlines()[-1] == "the cat sat on a mat"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--examples=x", "either --text or --examples"),
        ("--pack", "Pass those with --examples"),
        ("--skip_long", "Pass those with --examples"),
    ],
)
def test_a_flag_that_a_text_would_ignore_is_refused(finetune, flag, message):
    with pytest.raises(SystemExit, match=message):
        finetune(flag)


GOOD = '{"prompt": "a", "answer": "cat", "note": "\u2028"}'


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("the cat", "^Line 3 of .* is not JSON at column 1. Write one object on each line"),
        (f"[{GOOD}]", "^Line 3 of .* is not a JSON object"),
        ('{"prompt": "a", "reply": "cat"}', r'^Line 3 .* no "answer" among \["prompt", "reply"\]'),
        ('{"prompt": "a", "answer": 4}', '^Line 3 of .* has 4 as its "answer". Make that a quoted'),
        ('{"prompt": "", "answer": "cat"}', '^Line 3 of .* has an empty "prompt"'),
        ('{"prompt": "a", "answer": ""}', '^Line 3 of .* has an empty "answer"'),
        (r'{"prompt": "a", "answer": "\ud83d"}', "^Line 3 of .*ud83d.* half a character"),
        (GOOD.replace("cat", "cat " * 8), "on line 3. Pass --context=9, or --skip_long"),
        ("", "takes 2 examples"),
    ],
)
def test_a_bad_example_is_refused_with_its_line(finetune, tmp_path, line, message):
    (tmp_path / "examples").write_text(f"{GOOD}\n\n{line}\n", "utf-8")
    with pytest.raises(SystemExit, match=message):
        finetune(data="examples")


def test_answers_need_a_token_to_end_with(finetune, tmp_path):
    save_model(tmp_path, eos_token_id=None)
    (tmp_path / "examples").write_text(GOOD, "utf-8")
    with pytest.raises(SystemExit, match="no eos_token_id"):
        finetune(data="examples")


def test_each_device_holds_a_slice_of_a_matrix(example):
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    shapes = (8, 4), (6, 8), (20, 4), (8,)
    arrays = [example.shard(mesh, 20, np.ones(shape)) for shape in shapes]
    assert [x.addressable_data(0).shape for x in arrays] == [(2, 4), *shapes[1:]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "needs model_type='llama', and got 'gpt2'"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "no RoPE scaling of rope_type='yarn'"),
        ({"rope_scaling": {"type": "linear"}}, "no RoPE scaling of rope_type='linear'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "needs a positive factor, and got None"),
        ({"rope_scaling": LLAMA3 | {"low_freq_factor": 4}}, "needs high_freq_factor above"),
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
