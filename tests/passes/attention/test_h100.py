"""cuDNN finds a kernel for all that it is sent, in a compile for H100s. See `make test-h100`."""

import jax
import jax.numpy as jnp
import pytest

import autoprec
from benchmarks import batches, h100, hlo
from benchmarks.models import gpt
from tests.passes.attention import on_cards

cudnn = autoprec.autocast(autoprec.get_policy("bf16", attention="cudnn"))


@pytest.fixture(autouse=True)
def compiler():
    h100.devices()


def kernels(text):
    return [x for x in hlo.kernels(text) if "__cudnn$fmha" in x.instruction.attributes]


@pytest.mark.parametrize("name", on_cards.CASES)
def test_each_argument_compiles(name):
    attend, arrays, [given, *_] = on_cards.CASES[name]()
    step = h100.compiled(on_cards.with_gradients(cudnn(attend)), arrays, jnp.asarray(given))
    assert any("Backward" in x.instruction.attributes for x in kernels(step.as_text()))


@pytest.mark.parametrize("row", ["padded", "packed"])
def test_a_sharded_batch_stays_where_it_is(row):
    config = gpt.Config(layers=1, heads=4, width=256, context=512, batch=16, vocab=64)
    mesh = jax.sharding.Mesh(h100.devices(), "data")

    def placed(x, *spec):
        return jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec))
        )

    params, text = gpt.GPT2.shapes(config)
    ids = jax.ShapeDtypeStruct((config.batch, config.context), jnp.int32)
    args = jax.tree.map(placed, params), placed(text, "data"), placed(ids, "data")
    text = h100.compiled(batches.step(row, config), *args).as_text()
    assert set(hlo.collective_bytes(text)) == {"all-reduce"}
    assert [x.instruction.type.startswith("(bf16[2,4,512,64]") for x in kernels(text)] == [True] * 2
