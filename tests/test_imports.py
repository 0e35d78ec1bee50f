"""The package's imports point one way, and the pinned libraries import."""

import ast
import graphlib
import pathlib

import jax
import pytest

from tests import optional

PACKAGE = pathlib.Path(__file__).parents[1] / "autoprec"
LAYERS = [
    {"_jax"},
    {"_policy"},
    {"_formats"},
    {"_facts"},
    {"_cast"},
    {"_passes"},
    {"_blocks"},
    {"_frameworks", "_training"},
    {"_delayed", "_serving", "_reports", "flags"},
]


def imports(package):
    """Returns what each module imports from the package, be it inside a function or for types."""
    files = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path
        for path in package.rglob("*.py")
    }
    files = {name.removesuffix(".__init__"): path for name, path in files.items()}
    graph = {name: set() for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names} & files.keys()
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{name} has a relative import"
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    graph[name] |= {submodule if submodule in files else node.module} & files.keys()
    return graph


def test_there_is_no_circle():
    graphlib.TopologicalSorter(imports(PACKAGE)).prepare()  # Raises a CycleError that names one.


def test_a_circle_through_a_function_would_be_found(tmp_path):
    (tmp_path / "a.py").write_text(f"from {tmp_path.name} import b")
    (tmp_path / "b.py").write_text(f"def f():\n    from {tmp_path.name}.a import g")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports(tmp_path)).prepare()


def test_a_folder_imports_only_from_those_below_it():
    height = {folder: i for i, layer in enumerate(LAYERS) for folder in layer}
    graph = imports(PACKAGE)
    del graph["autoprec"]
    pairs = [(name, other) for name, others in graph.items() for other in others]
    folders = {pair: [name.split(".")[1] for name in pair] for pair in pairs}
    assert [pair for pair, (a, b) in folders.items() if a != b and height[a] <= height[b]] == []


def test_no_library_is_skipped_on_a_pinned_jax():
    pins = (PACKAGE.parent / "constraints.txt").read_text()
    if f"\njax=={jax.__version__};" not in pins:
        pytest.skip("this JAX is not pinned")
    assert optional.BROKEN == {}
