"""Module rules for Flax Linen, Flax NNX and Equinox."""

import subprocess
import sys
import threading

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import autoprec
from autoprec._frameworks import wrapping
from tests import jaxprs
from tests.frameworks.helpers import KEY, X, dtypes, matmuls, rules
from tests.optional import needs, nnx

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# Each library's network is blocks/0/up, blocks/1/up, head; the head is a subclass of its linear.


class LinenHead(nn.Dense):
    pass


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(8, name="up")(x)


class LinenNet(nn.Module):
    block: type = LinenBlock

    def setup(self):
        self.blocks = [self.block() for _ in range(2)]
        self.head = LinenHead(4)

    def __call__(self, x):
        return self.head(self.encode(x))

    def encode(self, x):
        return self.blocks[1](self.blocks[0](x))


class NNXHead(nnx.Linear):
    pass


class NNXBlock(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.Linear(8, 8, rngs=rngs)

    def __call__(self, x):
        return self.up(x)


class NNXNet(nnx.Module):
    def __init__(self, call=lambda block, x: block(x)):
        self.blocks = nnx.List(NNXBlock(nnx.Rngs(i)) for i in range(2))
        self.head = NNXHead(8, 4, rngs=nnx.Rngs(2))
        self.call = call

    def __call__(self, x):
        return self.head(self.encode(x))

    def encode(self, x):
        return self.call(self.blocks[1], self.call(self.blocks[0], x))


class EquinoxHead(eqx.nn.Linear):
    pass


class EquinoxBlock(eqx.Module):
    up: eqx.nn.Linear

    def __call__(self, x):
        return jax.vmap(self.up)(x)


class EquinoxNet(eqx.Module):
    blocks: list
    head: EquinoxHead

    def __init__(self):
        self.blocks = [EquinoxBlock(eqx.nn.Linear(8, 8, key=KEY)) for _ in range(2)]
        self.head = EquinoxHead(8, 4, key=KEY)

    def __call__(self, x):
        return jax.vmap(self.head)(self.encode(x))

    def encode(self, x):
        return self.blocks[1](self.blocks[0](x))


def linen_net(**options):
    model = LinenNet(**options)
    return model.bind(model.init(KEY, X))


LIBRARIES = {
    "linen": (linen_net, nn.Dense, LinenHead, LinenBlock, "blocks_1"),
    "nnx": (NNXNet, nnx.Linear, NNXHead, NNXBlock, "blocks/1"),
    "equinox": (EquinoxNet, eqx.nn.Linear, EquinoxHead, EquinoxBlock, "blocks/1"),
}


def under(modules, fn):
    return matmuls(autoprec.autocast(rules(modules))(lambda x: fn(x)), X)


@pytest.mark.parametrize("library", LIBRARIES)
def test_class_and_path_rules(library):
    build, linear, head, block, second = LIBRARIES[library]
    model = build()
    assert under({linear: "fp16"}, model) == "fp16 fp16 fp16"
    assert under({linear: "fp16", head: "f32"}, model) == "fp16 fp16 f32"
    assert under({block: "f32"}, model) == "f32 f32 bf16"
    assert under({"head": "f32"}, model) == "bf16 bf16 f32"
    assert under({second: "f32"}, model) == "bf16 f32 bf16"
    assert under({f"{second}/up": "f32", linear: "fp16"}, model) == "fp16 f32 fp16"
    assert under({block: "f32", f"{second}/up": "fp16"}, model) == "f32 fp16 bf16"
    assert under({type(model): "f32"}, lambda x: model.encode(x)) == "f32 f32"
    assert under({f"{second}/up": "f32"}, lambda x: model.blocks[1](x)) == "f32"
    with pytest.warns(UserWarning, match="haed"):
        assert under({"haed": "f32"}, model) == "bf16 bf16 bf16"


@pytest.mark.parametrize("library", LIBRARIES)
def test_output_dtype(library):
    model = LIBRARIES[library][0]()
    with autoprec.autocast(rules({"head": "c=bf16,o=fp16"})):
        assert model.encode(X).dtype == jnp.float32
        assert model(X).dtype == jnp.float16
    with autoprec.autocast("c=bf16,o=bf16"):
        assert model(X).dtype == jnp.bfloat16


def test_linen_remat():
    model = linen_net(block=nn.remat(LinenBlock))
    assert under({"blocks_1/up": "f32", LinenBlock: "fp16"}, model) == "fp16 f32 bf16"


def test_linen_jit_shares_a_trace_between_siblings_and_says_so():
    model = linen_net(block=nn.jit(LinenBlock))
    assert under({"blocks_*/up": "f32"}, model) == "f32 f32 bf16"
    with pytest.warns(UserWarning, match="nn.jit reuses"):
        under({"blocks_0": "f32"}, model)


def test_linen_scan():
    class Step(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.Dense(8, name="down")(nn.Dense(8, name="up")(x)), None

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            layers = nn.scan(
                Step, variable_axes={"params": 0}, split_rngs={"params": True}, length=2
            )
            return layers(name="layers")(x, None)[0]

    apply = autoprec.autocast(rules({"layers/down": "f32", nn.Dense: "fp16"}))(Net().apply)
    assert matmuls(apply, jax.eval_shape(Net().init, KEY, X), X) == "fp16 f32"


def test_linen_norms_ignore_activation_dtype():
    model = nn.BatchNorm(use_running_average=False, momentum=0.999)
    variables = model.init(KEY, X)

    @autoprec.autocast(autoprec.get_policy("bf16", activation_dtype="bf16"))
    def apply(x):
        return model.apply(variables, x, mutable="batch_stats")

    assert jaxprs.operand_dtypes(jaxprs.trace(apply, X), "add", "sub", "mul") == {"float32"}


def test_linen_spectral_norm_iterates_in_float32_around_a_narrow_layer():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.SpectralNorm(nn.Dense(8))(x, update_stats=False)

    variables = jax.eval_shape(Net().init, KEY, X)
    *iteration, layer = matmuls(autoprec.autocast("bf16")(Net().apply), variables, X).split()
    assert (set(iteration), layer) == ({"f32"}, "bf16")


def functional(model):
    """NNX's transformations need variables that belong to the current trace."""
    return lambda x: nnx.merge(*nnx.split(model), copy=True)(x)


@pytest.mark.parametrize("lift", [nnx.remat, nnx.jit])
def test_nnx_copies_of_identical_blocks_match_wildcards_only(lift):
    model = functional(NNXNet(lift(lambda block, x: block(x))))
    assert under({"blocks/*/up": "f32"}, model) == "f32 f32 bf16"
    assert under({"blocks": "f32"}, model) == "f32 f32 bf16"
    assert under({NNXBlock: "fp16"}, model) == "fp16 fp16 bf16"
    with pytest.warns(UserWarning, match="blocks/1"):
        assert under({"blocks/1": "fp16"}, model) == "bf16 bf16 bf16"


def test_nnx_scanned_layers():
    class Net(nnx.Module):
        def __init__(self):
            self.layers = nnx.vmap(lambda key: NNXBlock(nnx.Rngs(key)))(jax.random.split(KEY))
            self.up = nnx.Linear(8, 8, rngs=nnx.Rngs(0))

        def __call__(self, x):
            scan = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            return self.up(scan(x, self.layers))

    assert under({"layers/up": "f32"}, functional(Net())) == "f32 bf16"


def test_a_jitted_method_is_traced_again_where_a_rule_differs():
    class Pair(nnx.Module):
        def __init__(self):
            self.q = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
            self.k = nnx.Linear(8, 8, rngs=nnx.Rngs(0))

        @nnx.jit
        def __call__(self, x):
            return self.k(self.q(x))

    found = under({"layers/1/k": "f32"}, functional(nnx.Sequential(Pair(), Pair())))
    assert found == "bf16 bf16 bf16 f32"


def test_nnx_updates_state_inside_the_block():
    model = nnx.BatchNorm(8, momentum=0.0, rngs=nnx.Rngs(0))
    with autoprec.autocast(rules({nnx.BatchNorm: "f32"})):
        model(X)
    assert jnp.allclose(model.mean[...], X.mean(0), atol=1e-6)
    assert dtypes(nnx.state(model)) == {"float32"}


def test_nnx_tabulate_works_while_methods_are_wrapped():
    before = NNXNet.__call__
    with autoprec.autocast(rules({"head": "f32"})):
        assert "NNXHead" in nnx.tabulate(NNXNet(), X)
    assert NNXNet.__call__ is before


def test_equinox_scopes_and_filtered_transformations():
    model = EquinoxNet()
    assert under({"eqx.nn.Linear": "fp16"}, model) == "fp16 fp16 fp16"
    assert under({"head": "f32"}, eqx.filter_jit(model)) == "bf16 bf16 f32"
    assert under({"head": "f32"}, eqx.filter_checkpoint(model)) == "bf16 bf16 f32"


@pytest.mark.parametrize("build", [NNXNet, EquinoxNet])
@pytest.mark.parametrize("enabled", [True, False])
def test_reports_can_read_each_ops_module(build, enabled):
    model = build()
    with wrapping.labelled():
        jaxpr = jaxprs.trace(autoprec.autocast("bf16", enabled=enabled)(lambda x: model(x)), X)
    stacks = [eqn.source_info.name_stack.stack for eqn in jaxprs.eqns(jaxpr, "dot_general")]
    labels = [
        [e.name for e in stack if isinstance(e.name, wrapping.ModulePath)] for stack in stacks
    ]
    assert [names[-1] for names in labels] == ["blocks/0/up", "blocks/1/up", "head"]


def test_a_bound_method_is_not_traced_again_in_each_block():
    traces = []

    class Net(eqx.Module):
        def encode(self, x):
            traces.append(x)
            return x

    call = eqx.filter_jit(lambda method, x: method(x))
    for _ in range(3):
        with autoprec.autocast(rules({Net: "f32"})):
            call(Net().encode, X)
    assert len(traces) == 1


@needs("flax.nnx")
def test_classes_are_wrapped_only_while_a_block_needs_it():
    def methods():
        return [vars(cls)["__call__"] for cls in (nnx.Linear, eqx.nn.Linear, NNXNet)]

    before = methods()
    with autoprec.autocast("bf16"):
        assert methods() == before
        with pytest.raises(KeyError), autoprec.autocast(rules({"head": "f32"})):
            assert methods() != before
            raise KeyError
    assert methods() == before


def test_threads_keep_their_own_rules():
    model, found = EquinoxNet(), []

    def other():
        found.append(matmuls(model, X))
        found.append(under({"head": "fp16"}, model))

    def forward(x):
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()
        return model(x)

    assert under({"head": "f32"}, forward) == "bf16 bf16 f32"
    assert found == ["f32 f32 f32", "bf16 bf16 fp16"]


def test_flax_and_equinox_are_never_imported():
    script = """
import sys, jax, autoprec
with autoprec.autocast(autoprec.get_policy("bf16", modules={"scope": "f32"})):
    with jax.named_scope("scope"):
        jax.numpy.ones((2, 2)) @ jax.numpy.ones((2, 2))
print(sorted({"flax", "equinox"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "[]\n", result.stderr
