import gc
import os
import re

import jax
import pytest

# Subprocesses that tests start choose their own devices, so this is not an environment variable.
jax.config.update("jax_num_cpu_devices", 4)
os.environ.setdefault("MPLBACKEND", "Agg")
gc.set_threshold(50_000, 20, 20)  # Traces make many objects, and JAX's caches keep many more.

from tests import optional  # noqa: E402  It may make an array, which fixes the number of devices.

# These look for faults that depend on the machine code, or run long enough to repay optimising it.
OPTIMISED = (
    "h100",
    "tests/benchmarks/",
    "tests/gpu/",
    "tests/passes/attention/exhaustive.py::test_transformation",
    "tests/passes/test_one_copy.py",
    "tests/training/",
)


# `make test-long` runs these: slow forms of what other tests check, and the benchmark's own code.
LONG = re.compile(
    r"test_it_equals_the_joined_batch\[.*-8\]"
    r"|test_a_recurrence_is_not_rounded\[python"
    r"|test_the_form_of_its_loop_does_not_matter\[(python|jits)"
    r"|test_a_layer_that_was_frozen_takes_ordinary_steps\[.*bf16"
    r"|test_eager_training_in_one_block.*1000"
    r"|test_a_mask_built_by_a_long_loop_is_fused\[(logical_or|add)"
    r"|test_a_weight_shared_by_many_layers\[float32"
    r"|test_compensated_summation_in_16_bits\[staged-python-(by|reversed)"
    r"|test_random_programs_agree_with_float32_wherever_their_pieces_are\[0"
    r"|test_it_learns_and_an_interrupted_run_resumes"
    r"|test_a_batch_in_parts_gives_the_same\[padding"
    r"|test_any_sharding_gives_the_same_without_a_mesh_in_context\[specs[12]"
    r"|test_each_block_makes_its_own_bits\[(linen|an old|flat|shared|haiku|a key for)"
    r"|test_totals_agree_with_an_independent_count\[haiku_resnet18-f32"
    r"|test_it_is_chunked_in_few_matmuls\[(simpo|dpo in|a rule that is|distillation by)"
    r"|test_the_experts_compute_the_same_gradient"
    r"|test_it_learns_on_a_4_bit_base"
    r"|test_a_few_rows_are_multiplied_in_place\[way[01]-(right|a stack|cut|left)"
    r"|test_packed_weights_follow_any_move\[(plain|split|joined|cond|calls|left|loop)\]"
    r"|test_it_is_sharded_like_its_parameter\[spec0"
    r"|test_passes_jaxs_own_checks"
    r"|test_an_interrupted_run_resumes_to_the_same_result"
    r"|test_random_programs_agree_with_float32_wherever_their_pieces_are\[[1-7]"
    r"|test_random_programs_agree_with_the_plain_caster\[([5-9]|1\d)"
    r"|test_it_fits_two_screens_in_any_terminal\[transformer"
    r"|test_sees_inside_every_transformation\[shard_map"
    r"|test_names_a_planted_(over|under)flow.*\[unrolled"
    r"|test_a_mask_built_by_a_long_loop_is_fused\[logical_and"
    r"|test_it_is_sharded_like_its_parameter\[spec1-AxisType.Explicit"
    r"|test_totals_agree_with_an_independent_count\[.*-bf16"
    r"|test_a_16_bit_weight_that_a_long_loop_shares_has_its_gradient\[(?!scan)"
    r"|test_what_would_compound_or_cancel_is_not_rounded\[associative"
    r"|test_under_plain_grad\[.*-(?!f32)"
    r"|test_off_leaves_the_program_as_written\[float32"
    r"|test_what_mixes_the_token_losses_spans_every_chunk\[.*False"
    r"|test_it_does_with_a_chunked_head\[(checkpoint|shares|sum over)"
    r"|test_it_does_in_eager_code\[(masked|halves)"
    r"|test_resuming_in_float32_keeps_the_remainders\[(eager|scan)"
    r"|test_a_layer_that_was_frozen_takes_ordinary_steps\[(adamw|amsgrad|nadam|adamax)"
    r"|test_backward_matmuls_are_narrow\[between"
    r"|test_the_norms_result_is_not_saved\[fp16"
    r"|test_it_learns_packed_answers_and_its_sample_ends_with_one"
    r"|test_a_batch_in_parts_gives_the_same\[steep"
    r"|test_the_older_generator_too"
    r"|test_under_plain_grad\[(kernel|convolution)"
    r"|test_through_any_call\[pmap"
    r"|test_eager_training_in_one_block.*bfloat16-50"
    r"|test_it_is_chunked_in_few_matmuls\[(orpo|kto)"
    r"|test_reports_and_delayed_scaling_enter_the_newer_calls\[jax_remat3"
    r"|test_jaxs_strict_options_are_for_the_users_code\[blockwise"
    r"|test_the_loss_falls\[(flax_nnx|equinox)"
    r"|tests/benchmarks/test_(run|serving)"
    r"|tests/formats/test_tutorial"
    r"|tests/reports/test_gpt2"
)


def pytest_configure(config):
    config.addinivalue_line("markers", "long: left out of `make test`, to keep it short")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(lambda item: LONG.search(item.nodeid), items):
        item.add_marker("long")


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """Skips LLVM's optimiser, which takes longer than most tests run. XLA's own passes stay."""
    quick = jax.default_backend() == "cpu" and not any(x in request.node.nodeid for x in OPTIMISED)
    jax.config.update("jax_disable_most_optimizations", quick)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    """Skips a test whose example or page of the manual imports a broken library."""
    try:
        return (yield)
    except ImportError as error:
        for library, message in optional.BROKEN.items():
            if str(error) == message:
                pytest.skip(optional.reason(library))
        raise


pytest_runtest_call = pytest_runtest_setup
