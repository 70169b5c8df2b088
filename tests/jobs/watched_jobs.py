"""Runs faulty_job.py and the service, with records in a folder of the test's."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

SCRIPT = Path(__file__).with_name("faulty_job.py")
FREESTEP = [sys.executable, "-m", "freestep"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(records, **more):
    return os.environ | {"FREESTEP_RECORDS": str(records), "PYTHONPATH": os.pathsep.join(sys.path), **more}


@contextlib.contextmanager
def running(command, records, **more):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), env=environment(records, **more), **output) as process:
        try:
            yield process
        finally:
            process.kill()


def rank_of(records, rank, port, fault, options, stage=3, prefix=(), **more):
    command = [*prefix, sys.executable, SCRIPT, fault, json.dumps(options), stage]
    return running(command, records, RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE="2", MASTER_PORT=str(port), **more)


@contextlib.contextmanager
def job(records, fault, stage=3, **options):
    """Two ranks, and no launcher to end a survivor."""
    port = free_port()
    with (
        rank_of(records, 0, port, fault, options, stage) as first,
        rank_of(records, 1, port, fault, options, stage) as last,
    ):
        yield first, last


def ended(process):
    output = process.communicate(timeout=200)[0]
    return process.returncode, output


def run_job(records, fault, stage=3, **options):
    with job(records, fault, stage, **options) as ranks:
        return [ended(rank) for rank in ranks]


def read_until(process, pattern):
    seen = ""
    for line in process.stdout:
        seen += line
        if match := re.search(pattern, line):
            return match
    raise AssertionError(f"no {pattern} in {seen}")


def command(records, *arguments, **more):
    with running([*FREESTEP, *arguments], records, **more) as process:
        return ended(process)


@contextlib.contextmanager
def service(records, *options, **more):
    with running([*FREESTEP, "watch", "--listen=127.0.0.1:0", *options], records, **more) as process:
        yield process, read_until(process, r"http://\S+")[0]


def get(url, data=None, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(urllib.request.Request(url, data, headers), timeout=30).read().decode()
