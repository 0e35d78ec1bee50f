"""The GPT example, at a tiny size, on the tests' four devices."""

import codecs
import importlib
import pathlib
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from absl import flags
from absl.testing import flagsaver

from tests.training.helpers import environment

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
TINY = ["--layers=1", "--width=16", "--heads=2", "--context=8", "--batch=6", "--sample=20"]
TEXT = "“Naïve café,” said Zoë.\nThat costs 5 €.\n" * 20


@pytest.fixture
def corpus(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("corpus")


@pytest.fixture
def train(corpus, capsys):
    def run(*arguments):
        example = importlib.import_module("train_gpt")
        with flagsaver.flagsaver():
            example.main(flags.FLAGS(["train_gpt.py", *TINY, *arguments]))
        return capsys.readouterr().out

    return run


def test_an_interrupted_run_resumes_to_the_same_result(train, tmp_path):
    options = ["--precision=fp16", "--param_dtype=fp16", "--state_dtype=bf16", "--accumulate=2"]
    options += ["--steps=30", "--learning_rate=0.02", "--checkpoint_every=20"]
    options += [f"--checkpoint_dir={tmp_path}"]
    whole = train(*options)
    assert "Using --batch=8" in whole
    assert "on 4 x cpu" in whole
    alphabet = int(re.search(r"(\d+) distinct", whole)[1])
    assert float(re.search(r"Validation loss (\S+)", whole)[1]) < 0.75 * np.log(alphabet)

    shutil.rmtree(tmp_path / "30")  # As if it had been killed before its last save.
    resumed = train(*options)
    assert "Resuming after step 20." in resumed
    assert resumed.partition("Steps:")[2] == whole.partition("Steps:")[2]


def test_a_checkpoint_of_another_run_is_refused(corpus, tmp_path):
    checkpoints = importlib.import_module("checkpoints")
    with checkpoints.Checkpoints(tmp_path, {"alphabet": "ab"}) as folder:
        folder.save(1, {"w": np.ones(2)})
    for alphabet, size, difference in (("ac", 2, "alphabet"), ("ab", 3, "w")):
        with (
            checkpoints.Checkpoints(tmp_path, {"alphabet": alphabet}) as folder,
            pytest.raises(checkpoints.CheckpointError, match=f"from this run in {difference}"),
        ):
            folder.restore({"w": np.ones(size)})


def flip_a_bit(step):
    largest = max((step / "state").rglob("d/*"), key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)


def cut_every_file(step):
    for path in filter(pathlib.Path.is_file, step.rglob("*")):
        path.write_bytes(path.read_bytes()[:9])


def lose_the_state_and_its_checksums(step):
    (step / "checksums.txt").unlink()
    shutil.rmtree(step / "state")


@pytest.mark.parametrize("damage", [flip_a_bit, cut_every_file, lose_the_state_and_its_checksums])
def test_a_damaged_checkpoint_names_the_intact_one(corpus, tmp_path, caplog, damage):
    checkpoints = importlib.import_module("checkpoints")
    state = {"w": np.random.default_rng(0).normal(size=4096)}
    with checkpoints.Checkpoints(tmp_path, {}) as folder:
        folder.save(9, state)
        folder.save(10, state)
    (tmp_path / "9" / "checksums.txt").unlink()  # Version 0.1 wrote none.
    caplog.clear()
    for step, advice in (("10", "The newest intact one is step 9"), ("9", "No intact one")):
        (damage if step == "10" else cut_every_file)(tmp_path / step)
        files = sorted(tmp_path.rglob("*"))
        with (
            checkpoints.Checkpoints(tmp_path, {}) as folder,
            pytest.raises(checkpoints.CheckpointError, match=f"^Step 10 .* damaged.*{advice}.*$"),
        ):
            folder.restore(state)
        assert sorted(tmp_path.rglob("*")) == files
    assert not caplog.records


def test_a_missing_file_gets_a_one_line_error(tmp_path):
    command = [sys.executable, EXAMPLES / "train_gpt.py", f"--text={tmp_path / 'absent.txt'}"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment())
    assert result.returncode == 1
    assert re.fullmatch(r"Cannot read .*absent\.txt.*\n", result.stderr)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (b"", "cp1252"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_text_is_read_however_it_was_saved(corpus, tmp_path, mark, encoding, newline):
    (tmp_path / "text").write_bytes(mark + TEXT.replace("\n", newline).encode(encoding))
    assert corpus.read_text(str(tmp_path / "text")) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF16_LE + " \r\n".encode("utf-16-le"), "is empty"),
        (b"To be.", "has 6 characters.*needs 90"),
        (bytes(range(256)) * 9, "Cannot tell the encoding"),
        ("吾輩は猫である。".encode("shift_jis") * 50, "--encoding"),
    ],
)
def test_an_unusable_file_is_refused(train, tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit, match=message) as error:
        train(f"--text={tmp_path / 'text'}")
    assert "\n" not in error.value.code


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Hyvää päivää! Älä määrää, yö on pitkä.\n" * 40, "cp1252"), ("猫である。" * 50, "shift_jis")],
    ids=["Finnish", "Japanese"],
)
def test_text_that_is_not_detected_is_refused_until_it_is_named(corpus, tmp_path, text, encoding):
    (tmp_path / "text").write_text(text, encoding)
    with pytest.raises(corpus.TextError, match="Pass --encoding"):
        corpus.read_text(str(tmp_path / "text"))
    assert corpus.read_text(str(tmp_path / "text"), encoding) == text
    with pytest.raises(corpus.TextError, match="can't decode byte"):
        corpus.read_text(str(tmp_path / "text"), "utf-8")


@pytest.mark.parametrize("length", [90, 170, 171, 799])
def test_validation_predicts_each_held_out_character_once(corpus, length):
    data = corpus.Corpus(TEXT[:length], context=8)
    targets = data.held_out_batches(2)[..., 1:].ravel()
    assert data.decode(targets[targets >= 0]) == TEXT[length * 9 // 10 + 1 : length]
