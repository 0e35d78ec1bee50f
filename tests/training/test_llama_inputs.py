"""Padding, packing and the KV cache change nothing that the Llama example computes."""

import functools
import importlib
import itertools
import json

import chex
import jax
import numpy as np
import optax
import pytest

import autoprec
from tests.optional import nnx
from tests.training.test_finetune_llama import CONFIG, EXAMPLES, LAYER, LLAMA3, SHAPES, save_model

# Float32 sums of a few terms in another order, in results of about 1.
CLOSE = {"rtol": 1e-5, "atol": 1e-5}
TOKENS = np.int32([[3, 1, 4, 1, 5, 2, 6, 5], [2, 7, 1, 0, 2, 3, 1, 4]])


def load(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return importlib.import_module(name)


@pytest.fixture(scope="module")
def llama():
    return load("llama_model")


@pytest.fixture(scope="module")
def batches():
    return load("batches")


@pytest.fixture(scope="module")
def model(llama):
    """It has two layers, so that a cache could mix them up."""
    shapes = SHAPES | {f"model.layers.1.{name}": shape for name, shape in LAYER.items()}
    rng = np.random.RandomState(0)
    weights = {f"{name}.weight": rng.normal(len(x) == 1, 0.3, x) for name, x in shapes.items()}
    return llama.load(llama.read_config(CONFIG | {"num_hidden_layers": 2}), weights, np.float32)


@jax.jit
def forward(model, *inputs):
    return model(*inputs)


@jax.jit
def decode(model, *inputs):
    return model.decode(*inputs)


def alone(model, tokens):
    """Returns the logits of one document, with no mask. Filling its end saves a compile."""
    row = np.resize(tokens, TOKENS.shape[1])
    return forward(model, np.stack([row, row]))[0, : len(tokens)]


@pytest.mark.parametrize(
    "documents",
    [
        pytest.param([[1, 1, 1, 1, 1, 0, 0, 0], [1, 1, 0, 0, 0, 0, 0, 0]], id="right"),
        pytest.param([[0, 0, 0, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0, 1, 1]], id="left"),
        pytest.param([[1, 1, 1, 2, 2, 3, 3, 3], [1, 1, 2, 2, 2, 2, 0, 0]], id="packed"),
        # Only here do positions show: RoPE is blind to a shift of a whole document.
        pytest.param([[1, 1, 0, 0, 1, 1, 1, 1], [0, 1, 0, 1, 0, 1, 0, 1]], id="gaps"),
    ],
)
def test_each_document_has_the_logits_that_it_has_alone(model, documents):
    documents = np.int32(documents)
    logits = np.asarray(forward(model, TOKENS, documents))
    assert np.isfinite(logits).all()
    for tokens, numbers, row in zip(TOKENS, documents, logits, strict=True):
        for number in range(1, numbers.max() + 1):
            own = numbers == number
            np.testing.assert_allclose(row[own], alone(model, tokens[own]), **CLOSE)


def test_given_positions_are_used(model):
    documents, positions = np.ones_like(TOKENS), np.int32([range(3, 11), range(0, 16, 2)])
    shifted, spread = forward(model, TOKENS, documents, positions) - forward(model, TOKENS)
    np.testing.assert_allclose(shifted, 0, **CLOSE)
    assert np.abs(spread).max() > 0.1


def test_cached_decoding_equals_the_full_pass_until_the_cache_is_full(llama, model):
    documents = np.ones_like(TOKENS)
    documents[1, :3] = 0  # The second prompt is shorter, and padded on the left.
    cache = llama.empty_cache(model.config, 2, 8)
    logits, cache = decode(model, TOKENS[:, :4], cache, documents[:, :4])
    parts = [logits]
    for i in range(4, 8):
        logits, cache = decode(model, TOKENS[:, i : i + 1], cache)
        parts.append(logits)
    np.testing.assert_allclose(np.hstack(parts), forward(model, TOKENS, documents), **CLOSE)
    assert np.isnan(decode(model, TOKENS[:, :1], cache)[0]).all()


def test_the_sample_is_that_of_full_passes(model, monkeypatch):
    sampling, rng, expected = load("sampling"), np.random.default_rng(0), [3]
    monkeypatch.setattr(sampling, "TEMPERATURE", 0.05)  # Or the noise would hide wrong logits.
    for _ in range(7):
        logits = np.asarray(alone(model, np.int32(expected))[-1], float)
        expected.append(int(np.argmax(logits / sampling.TEMPERATURE + rng.gumbel(size=8))))
    assert sampling.sample(jax.jit(model.decode), model.config, [3], length=7, seed=0) == expected


@pytest.mark.parametrize("field", ["rope_scaling", "rope_parameters"])
def test_llama_3s_frequencies_follow_the_formula(llama, field):
    fields = {"rope_parameters": None, "head_dim": 64, "rope_theta": 5e5, field: LLAMA3}
    plain = 5e5 ** (-np.arange(0, 64, 2) / 64)
    wavelength = 2 * np.pi / plain
    short, long = wavelength < 8192 / 4, wavelength > 8192 / 1
    smooth = (8192 / wavelength - 1) / (4 - 1)
    between = (1 - smooth) * plain / 32 + smooth * plain
    assert short.any() and long.any() and not (short | long).all()
    expected = np.select([short, long], [plain, plain / 32], between)
    frequencies = jax.jit(llama.frequencies, static_argnums=0)(llama.read_config(CONFIG | fields))
    np.testing.assert_allclose(frequencies, expected, rtol=1e-6)  # A few float32 roundings.


def make_examples(*lengths):
    """Takes the length of each prompt and its answer."""
    rng, example = np.random.RandomState(0), load("prompts").Example
    return [example(np.int32(rng.randint(8, size=p + a)), p, 1) for p, a in lengths]


def test_only_answers_are_targets_and_positions_restart(batches, tmp_path):
    save_model(tmp_path)
    # Llama 3's tokenizer, too, starts each text with a token. An answer must not get one.
    start = [{"SpecialToken": {"id": "and", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    pair = [*start, {"Sequence": {"id": "B", "type_id": 0}}]
    template = {"type": "TemplateProcessing", "single": start, "pair": pair}
    template["special_tokens"] = {"and": {"id": "and", "ids": [6], "tokens": ["and"]}}
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"post_processor": template}))
    tokenizer = load("pretrained").read(tmp_path)[2]
    pairs = [("the cat", "sat on"), ("a", "mat slept")]  # The second has its own end token.
    text = "\n".join(json.dumps({"prompt": p, "answer": a}) for p, a in pairs)
    batch = batches.lay_out([load("prompts").parse(text, "file", tokenizer, [0, 7])], 9)
    assert batch.tokens.tolist() == [[6, 0, 1, 2, 3, 6, 4, 5, 0]]
    assert batch.targets.tolist() == [[-1, -1, 2, 3, 7, -1, 5, 7, -1]]
    assert batch.documents.tolist() == [[1, 1, 1, 1, 1, 2, 2, 2, 0]]
    assert batch.positions.tolist() == [[0, 1, 2, 3, 4, 0, 1, 2, 0]]


def test_packed_and_padded_steps_have_the_loss_and_gradient_of_each_example_alone(batches, model):
    script, model = load("finetune_llama"), nnx.clone(model)
    model.layers = nnx.List(model.layers[:1])
    # Keys and values are how one document would reach another.
    for layer in (model.layers[0].self_attn.k_proj, model.layers[0].self_attn.v_proj):
        layer.kernel = nnx.LoRAParam(layer.kernel.get_value())
    graphdef, trained, frozen = nnx.split(model, nnx.LoRAParam, ...)
    examples = make_examples((1, 6), (3, 1), (2, 2), (2, 1))
    count = 6 + 1 + 2 + 1

    @jax.jit
    @jax.value_and_grad
    def share(trained, tokens, answer):
        logits = nnx.merge(graphdef, trained, frozen)(tokens[None, :-1])[0]
        return -(jax.nn.log_softmax(logits)[np.arange(8), tokens[1:]] * answer).sum() / count

    shares = [
        share(
            trained, np.resize(x.tokens, 9), np.isin(range(8), range(x.prompt_length - 1, x.size))
        )
        for x in examples
    ]
    expected = jax.tree.map(lambda *xs: np.sum(xs, 0), *shares)

    policy = autoprec.Policy("f32")
    tx = autoprec.optimizer(optax.sgd(1.0), policy)
    base = script.Base(nnx.merge(graphdef, trained, frozen), policy, None)
    step = jax.jit(functools.partial(script.train_step, base, tx, 2))
    # The micro-batches have unequal counts of targets, and at last one has none.
    first, second = batches.pack_rows(examples, 8)
    for rows in ([[x] for x in examples], [first, second, [], []], [first, [], second, []]):
        state = script.State(trained, tx.init(trained))
        state, loss = step(state, frozen, batches.lay_out(rows, 8))
        grads = jax.tree.map(np.subtract, trained, state.adapters)
        chex.assert_trees_all_close((loss, grads), expected, **CLOSE)


@pytest.mark.parametrize(("pack", "rows"), [(False, 36), (True, 18)])
def test_an_epoch_has_each_example_once_and_the_rest_are_held_out(batches, pack, rows):
    examples = make_examples(*[(1, 2), (2, 5), (3, 1), (4, 2)] * 10)
    data = batches.Examples(examples, context=8, limit=99, ends=[7], pack=pack)

    def documents(served):
        pairs = itertools.chain(*(zip(x.tokens, x.documents, strict=True) for x in served))
        return [row[ids == i].tolist() for row, ids in pairs for i in range(1, ids.max() + 1)]

    inputs = [example.tokens[:-1].tolist() for example in examples]
    served = documents([data.batch(4, 0, step) for step in range(2 * rows // 4)])
    assert sorted(served[:36]) == sorted(served[36:]) == sorted(inputs[:36])
    assert served[:36] != served[36:]
    assert sorted(documents(data.held_out_batches(3))) == sorted(inputs[36:])


def test_moving_the_end_of_a_prompt_changes_a_checkpoints_meaning(batches):
    a, b = (batches.Examples(make_examples(x, x), 8, 8, [7], pack=False) for x in [(1, 3), (2, 2)])
    assert a.tokens.tolist() == b.tokens.tolist()
    assert a.checksum != b.checksum
