"""Every spelling, transformation and sharding on every route. `make test-attention` runs it."""

import pytest

from tests.passes.attention import cases, checks, real_batches

every_route = pytest.mark.parametrize("route", checks.ROUTES)


@every_route
@pytest.mark.parametrize("name", cases.FOR_KERNELS)
def test_spelling(name, route):
    attend, asked = cases.FOR_KERNELS[name]
    checks.check_values(attend, route, asked)


@every_route
@pytest.mark.parametrize("name", cases.FOR_CUDNN)
def test_soft_cap(name, route):
    attend, asked = cases.FOR_CUDNN[name]
    checks.check_values(attend, route, asked)


@every_route
@pytest.mark.parametrize("name", cases.FULLY_MASKED)
def test_fully_masked_rows(name, route):
    checks.check_values(cases.FULLY_MASKED[name], route)


@every_route
@pytest.mark.parametrize("applied", real_batches.APPLIED)
@pytest.mark.parametrize("mask", real_batches.MASKS)
def test_real_batches(mask, applied, route):
    real_batches.check(mask, applied, route)


@pytest.mark.parametrize("passed", real_batches.PASSED)
def test_a_passed_mask(passed):
    model = real_batches.layers(passed, real_batches.MASKS["flax"], "chosen bias")
    runs = real_batches.compare(model, "cudnn", ["packed"])["packed"]
    assert {(call["mask"], call["bias"]) for call in runs} == {("PADDING_CAUSAL", None)}


@pytest.mark.parametrize("name", cases.FOR_BLOCKS)
def test_what_no_kernel_takes(name):
    checks.check_values(cases.FOR_BLOCKS[name][0], "own")


@every_route
@pytest.mark.parametrize("name", checks.TRANSFORMATIONS)
def test_transformation(name, route):
    checks.check_transformation(name, route)


@every_route
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        (name, mode)
        for name in checks.SHARDED
        for mode in ("auto", "explicit", "shard_map")
        if mode == "auto" or name != "pinned"
    ],
)
def test_sharding(name, mode, route):
    checks.check_sharded(name, mode, route)
