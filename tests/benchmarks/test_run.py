"""The benchmark's command line, at a toy size."""

import shlex

import pytest

from benchmarks import collectives, run, speed, targets


def table(text):
    lines = (line.strip("|").split("|") for line in text.splitlines() if line.startswith("| "))
    return {name.strip(): [cell.strip() for cell in cells] for name, *cells in lines}


def test_it_prints_the_chosen_rows_and_says_what_it_did_not_time(capsys):
    run.main(shlex.split("--tiny --models gpt --rows float32 autoprec --measure error trace"))
    out = capsys.readouterr().out
    found = table(out)
    assert list(found) == ["gpt", "float32", "autoprec"]
    assert found["gpt"] == ["Gradient error", "Trace, s"]
    assert float(found["float32"][0]) == 0
    assert 2**-11 < float(found["autoprec"][0]) < 2**-5  # a few bf16 roundings
    assert "No step is timed" in out


def test_an_unknown_row_is_refused_with_the_known_ones(capsys):
    with pytest.raises(SystemExit):
        run.main(["--models", "resnet50", "--rows", "hand_tuned"])
    assert "no row 'hand_tuned'. Use one of float32, torch_like" in capsys.readouterr().err


def test_targets_are_ratios_of_the_rows_that_were_measured():
    results = {
        ("gpt", "torch_like"): {"memory": 1000, "traffic": 10, "error": 0.01},
        ("gpt", "autoprec"): {"memory": 890, "traffic": 10.3},
        ("llama", "autoprec"): {"memory": 1},
    }
    assert [(target.what, target.met) for target in targets.of_results(results)] == [
        ("gpt: autoprec / torch_like, memory", True),
        ("gpt: autoprec / torch_like, traffic", False),
    ]


def test_only_our_rows_can_be_chosen(capsys):
    run.main(shlex.split("--tiny --models llama --ours --measure trace"))
    assert list(table(capsys.readouterr().out)) == [
        "llama",
        "autoprec",
        "autoprec_bf16_activations",
    ]


def test_collectives_are_held_to_hand_casts_with_the_same_sums():
    results = {
        ("FSDP", "by hand, float32 sums"): {"reduce-scatter": 200, "all-reduce": 0},
        ("FSDP", "autoprec"): {"reduce-scatter": 0, "all-reduce": 200},
        ("FSDP", "autoprec, bf16 sums"): {"reduce-scatter": 100, "all-reduce": 0},
    }
    assert [(t.measured, t.met) for t in collectives.of_results(results)] == [(2, False)]


def test_it_times_the_chosen_rows(capsys):
    argv = "--sizes tiny --layers 0 --rows float32 autoprec --rounds 1 --once"
    assert speed.main(shlex.split(argv)) == 0
    found = table(capsys.readouterr().out)
    assert list(found) == ["tiny, 0 layers", "float32", "autoprec"]
    assert float(found["autoprec"][0]) > 0


@pytest.mark.parametrize(
    ("cpuinfo", "said"),
    [
        ("model name\t: Some CPU\nflags\t\t: avx2 avx512f", "has no bf16 instructions"),
        ("flags\t\t: avx2 avx512_bf16", "with avx512_bf16"),
        ("Features\t: asimd bf16", "with bf16"),
        ("", "is unknown"),
    ],
)
def test_it_says_whether_the_cpu_has_bf16(cpuinfo, said):
    assert said in speed.describe_cpu(cpuinfo)
