import os

import jax
import pytest

# Subprocesses that tests start choose their own devices, so this is not an environment variable.
jax.config.update("jax_num_cpu_devices", 4)
os.environ.setdefault("MPLBACKEND", "Agg")

from tests import optional  # noqa: E402  It may make an array, which fixes the number of devices.

# These look for faults that depend on the machine code, or run long enough to repay optimising it.
OPTIMISED = (
    "h100",
    "tests/benchmarks/",
    "tests/gpu/",
    "tests/passes/attention/exhaustive.py",
    "tests/passes/test_one_copy.py",
    "tests/training/",
)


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
