"""Lets XLA compile cuDNN's fused attention on a Linux machine with no GPU.

cuDNN really picks an engine and compiles its kernel, so an unsupported shape or mask fails here as
it would on the card, and its workspace is counted. Only the last step is a placeholder: loading
the kernel into a driver. Nothing runs, so this says nothing of the kernel's results or speed.

This needs the `bench` extra and a C compiler.
"""

import ctypes
import pathlib
import re
import subprocess
import tempfile
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo

SUPPORTED = jax.__version_info__ >= (0, 12, 1)  # Older releases ask a real device.
VERSIONS = 'dnn_version: "9.19.0" runtime_version: "12.9.0" driver_version: "12.9.0"'
OPTIONS = {"xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_AUTO"}

_LIBRARIES = ("libcudart.so.12", "libnvrtc.so.12", "libcublasLt.so.12", "libcudnn.so.9")
_SUCCEEDS = {  # Every other entry point of the driver answers 34, "stub library".
    "cuLibraryLoadData": '(void **handle) { *handle = ""; return 0; }',
    "cuLibraryGetKernel": '(void **handle) { *handle = ""; return 0; }',
    "cuLibraryUnload": "() { return 0; }",
}


def enable() -> None:
    """Loads cuDNN and tells JAX's own checks of an H100, for the rest of the process."""
    engines = _library("libcudnn_engines_runtime_compiled.so.9").read_bytes()
    names = {name.decode() for name in re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", engines)}
    source = "\n".join(f"int {name}{_SUCCEEDS.get(name, '() { return 34; }')}" for name in names)
    with tempfile.TemporaryDirectory() as folder:
        driver = f"{folder}/libcuda.so.1"
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", driver]
        subprocess.run(command, input=source.encode(), check=True)
        ctypes.CDLL(driver)
    for name in _LIBRARIES:
        ctypes.CDLL(str(_library(name)))
    mock.patch.multiple(
        fused_attention_stablehlo,
        check_cudnn_version=lambda: 91900,
        check_compute_capability=lambda least: float(least) <= 9.0,
        is_cuda_compute_capability_equal=lambda version: version == "9.0",
    ).start()


def _library(name: str) -> pathlib.Path:
    import nvidia

    for root in nvidia.__path__:
        for path in pathlib.Path(root).glob(f"*/lib/{name}"):
            return path
    raise RuntimeError(f"{name} is not installed")
