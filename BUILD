# For Bazel 6. Third-party packages come from the Python on PATH, so activate a virtualenv that
# has the `test` extra, and then:
#
#   bazel test --test_env=PATH //:all
#   bazel run //:train_gpt -- --precision=fp16

load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_test")

package(default_visibility = ["//visibility:private"])

licenses(["notice"])

exports_files(["LICENSE"])

py_library(
    name = "autoprec",
    srcs = glob(["autoprec/**/*.py"]),
    data = ["autoprec/py.typed"],
    imports = ["."],
    visibility = ["//visibility:public"],
)

py_library(
    name = "examples",
    srcs = glob(["examples/*.py"]),
    imports = ["examples"],
    deps = [":autoprec"],
)

[
    py_binary(
        name = example,
        srcs = ["examples/%s.py" % example],
        deps = [":examples"],
    )
    for example in [
        "dpo_llama",
        "equinox_mlp",
        "finetune_llama",
        "flax_nnx",
        "gpt2_perplexity",
        "precision_tutorial",
        "resnet",
        "train_gpt",
    ]
]

py_library(
    name = "benchmarks",
    srcs = glob(["benchmarks/**/*.py"]),
    deps = [":autoprec"],
)

py_binary(
    name = "bench",
    srcs = ["benchmarks/run.py"],
    main = "benchmarks/run.py",
    deps = [":benchmarks"],
)

py_library(
    name = "test_support",
    testonly = True,
    srcs = glob([
        "docs/*.py",
        "tests/**/*.py",
    ]),
    data = [
        "README.md",
        "constraints.txt",
        "setup.cfg",
    ] + glob(
        [
            "docs/**",
            "tests/**",
        ],
        exclude = [
            "**/*.py",
            "**/__pycache__/**",
        ],
    ),
    deps = [
        ":autoprec",
        ":benchmarks",
        ":examples",
    ],
)

# One target for each file: tests/engine/test_cases.py is //:engine_test_cases.
[
    py_test(
        name = path[len("tests/"):-len(".py")].replace("/", "_"),
        srcs = ["tests/bazel_main.py"],
        args = [path],
        legacy_create_init = False,
        main = "tests/bazel_main.py",
        deps = [":test_support"],
    )
    for path in glob(
        ["tests/**/test_*.py"],
        # These need large installs, and have their own make targets.
        exclude = [
            "tests/formats/test_h100.py",
            "tests/formats/test_torchao.py",
            "tests/kernels/test_h100.py",
            "tests/passes/attention/test_h100.py",
            "tests/libraries/test_libraries.py",
        ],
    )
]

py_test(
    name = "doctests",
    srcs = ["tests/bazel_main.py"],
    args = ["autoprec"],
    legacy_create_init = False,
    main = "tests/bazel_main.py",
    deps = [":test_support"],
)
