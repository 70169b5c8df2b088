"""freestep bench."""

import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

import freestep
from watched_jobs import command, ended, run_job, running

ONCE = ["--cpu", "-n2", "-w1", "--rounds=1"]
HAS_MPI = shutil.which("mpicxx") is not None
TRANSPORTS = ["peer", *["collective-mpi", "mpi"] * HAS_MPI, "copy"]


def bench(folder, *arguments):
    status, output = command(folder, "bench", *ONCE, "--json", *arguments)
    assert status == 0, output
    report = json.loads(output)
    assert all(row["wrong"] == (None if row["transport"] == "copy" else 0) for row in report["results"])
    return report


def test_a_sweep_follows_the_formulas_of_nccl_tests_and_can_be_drawn(tmp_path):
    report = bench(tmp_path, "--ranks=3", "-b", "3K", "-e", "12M", "-f", "64", "--divergence=0.3", "--skew=5")
    rows = report["results"]
    assert [(row["operation"], row["size"], row["transport"]) for row in rows] == [
        (operation, size, transport)
        for operation in ("all_gather", "reduce_scatter")
        for size in (3 << 10, 192 << 10, 12 << 20)
        for transport in TRANSPORTS
    ]
    for row in rows:
        assert row["count"] == row["size"] / 3 / 4
        assert row["algbw"] == pytest.approx(row["size"] / row["time_us"] / 1000)
        assert row["busbw"] == pytest.approx(row["algbw"] * 2 / 3)
    (tmp_path / "results.json").write_text(json.dumps(report))
    plot = Path(__file__).parents[2] / "bench" / "plot.py"
    subprocess.run([sys.executable, plot, tmp_path / "results.json", tmp_path / "curves.svg"], check=True)
    assert "reduce_scatter" in (tmp_path / "curves.svg").read_text()


def test_the_table_ends_with_a_config(tmp_path):
    status, output = command(tmp_path, "bench", *ONCE, "-e64M", "-f256", "-dbfloat16", "--transports=peer")
    assert status == 0
    assert all(column in output for column in ("size", "time", "algbw", "busbw", "#wrong"))
    suggested = json.loads(output.splitlines()[-1].removeprefix("#"))["zero_optimization"]
    assert set(suggested) == {"stage3_prefetch_bucket_size", "reduce_bucket_size"}


@pytest.mark.skipif(not HAS_MPI, reason="needs MPI")
def test_under_mpirun(tmp_path):
    program = Path(freestep.__file__).with_name("freestep-bench")
    allowed = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    with running(["mpirun", "-n", "2", program, *ONCE, "-e1K", "-dhalf"], tmp_path, **allowed) as process:
        status, output = ended(process)
    assert status == 0, output
    assert output.count("collective-mpi") == 2


def test_a_model_and_a_list_of_units_are_replayed(tmp_path):
    shapes = {"layers.0.a": [4, 6], "layers.0.b": [5], "layers.1.a": [4, 6], "head.weight": [10]}
    header = json.dumps({name: {"shape": shape} for name, shape in shapes.items()}).encode()
    (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    assert {row["size"] for row in bench(tmp_path, "--model", tmp_path)["results"]} == {4 * (24 + 6 + 24 + 10)}
    assert {row["size"] for row in bench(tmp_path, "--units=1K,3x2K")["results"]} == {7 << 10}


def test_a_flight_record_is_replayed(tmp_path):
    run_job(tmp_path, "crash")
    rows = bench(tmp_path, "--record", next(tmp_path.iterdir()), "--transports=peer")["results"]
    assert [row["operation"] for row in rows] == ["all_gather", "reduce_scatter"]
    # Three layers of 63 elements, padded for two ranks.
    assert rows[1]["size"] == 4 * 190


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("-b1X", '--minbytes is "1X", but it must be a size'),
        ("-f1", "--stepfactor"),
        ("-b1G", "--minbytes is more than --maxbytes"),
        ("--divergence=nan", "at least 0 and less than 1"),
        ("--transports=nccl", "nccl cannot run, since there is no GPU"),
        ("--units=1000G", "need up to"),
        (f"--model={__file__}", "is not a whole safetensors file"),
        ("--record=.", "no flight record"),
    ],
)
def test_bad_input_is_named(argument, message, tmp_path):
    status, output = command(tmp_path, "bench", "--cpu", argument)
    assert status != 0
    assert message in output
