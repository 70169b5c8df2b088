"""The example and the benchmark, run as users run them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from examples import records

ROOT = Path(__file__).parents[2]


def run(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, timeout=600)


def losses(ended):
    assert ended.returncode == 0, ended.stderr
    return map(float, re.search(r"The loss went from (\S+) to (\S+) in", ended.stdout).groups())


def test_the_example_learns_and_its_result_can_be_tuned_on_other_data(tmp_path):
    ended = run("examples/finetune_vl.py", "--steps=30", "--output", tmp_path / "first")
    untrained, trained = losses(ended)
    assert trained < untrained / 2
    assert "30/30" in ended.stderr
    assert ended.stdout.count("freestep: engine 1 runs ZeRO-3 on 2 rank(s), transport peer") == 1

    Image.new("RGBA", (90, 60), "red").save(tmp_path / "photo.png")
    own = [{"image": "photo.png", "prompt": "What is this?", "text": "A red ellipse."}, {"text": "The owl hoots."}]
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, own)))
    options = ["--model", tmp_path / "first", "--data", tmp_path / "own.jsonl", "--output", tmp_path / "second"]
    resumed, _ = losses(run("examples/finetune_vl.py", "--steps=2", *options))
    assert resumed < untrained * 0.7
    assert (tmp_path / "second" / "model.safetensors").exists()


@pytest.mark.long
def test_the_example_breaks_without_the_switch():
    ended = run("examples/finetune_vl.py", "--stock")
    assert ended.returncode != 0
    assert "0/100" in ended.stderr
    assert "Without the switch the job broke" in ended.stdout


def test_records_as_windows_saves_them(tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_bytes('\ufeff{"text": "caf\u00e9\u2028", "image": null}\r\n\r\n{"text": "b", "prompt": "a"}'.encode())
    assert records.read(path) == [records.Record("caf\u00e9\u2028", "", None), records.Record("b", "a", None)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a", "img": "b.png"}', 'unknown key "img"'),
        ('{"text": "a", "image": "b.png"}', "No such file.*b.png"),
        ('{"text": 3}', '"text" must be a string'),
        ('{"prompt": "a"}', 'expected one object on each line, with a "text"'),
        ('{"text": ', "Expecting value"),
    ],
)
def test_a_bad_record_is_named_by_its_line(line, message, tmp_path):
    (tmp_path / "data.jsonl").write_text('{"text": "fine"}\n' + line)
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        records.read(tmp_path / "data.jsonl")


@pytest.mark.long
@pytest.mark.parametrize("set_up", [False, True])
def test_the_benchmark_reports_every_engine(set_up, tmp_path):
    option = "--set-up" if set_up else f"--plot={tmp_path}/steps.svg"
    ended = run("-m", "bench.train", "--workloads=vl-mixed", "--width=64", "--depth=2", option)
    assert ended.returncode == 0, ended.stderr
    assert "on cpu, gloo, float32" in ended.stdout
    rows = re.findall(r"^  (\S+) +[1-9]\d* +[1-9]\d* ", ended.stdout, re.MULTILINE)
    assert rows == ["stock", "stock-leaf", "fsdp2", "freestep", "floor"]
    assert set_up or "stock-leaf" in (tmp_path / "steps.svg").read_text()
