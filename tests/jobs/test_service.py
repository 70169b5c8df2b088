"""freestep watch, status and report."""

import contextlib
import json
import signal
import subprocess
import sys
import urllib.error

import pytest

from hosts import two_hosts
from watched_jobs import FREESTEP, SCRIPT, command, ended, get, rank_of, read_until, run_job, running, service

TOKEN = "a token that is long enough"


@pytest.fixture(scope="module")
def dead_job(tmp_path_factory):
    """The records of a job in which rank 1 raised, and torchrun ended rank 0."""
    records = tmp_path_factory.mktemp("records")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    with running([*launcher, "--nproc-per-node=2", SCRIPT, "raise", "{}"], records) as process:
        assert ended(process)[0] != 0
    return next(records.iterdir())


def test_status_and_report_explain_a_dead_job_and_export_a_trace(dead_job, tmp_path):
    trace = tmp_path / "trace.json"
    for arguments in (["status"], ["report", dead_job, "--trace", trace], ["report", dead_job / "rank-0.flight"]):
        status, output = command(dead_job.parent, *arguments)
        assert status == 0
        assert "rank 1 raised IndexError" in output
    events = json.loads(trace.read_text())["traceEvents"]
    assert {"forward", "layers.1"} <= {event["name"] for event in events if event["pid"] == 1 and event.get("dur")}
    assert "File exists" in command(dead_job.parent, "report", dead_job, "--trace", trace)[1]
    assert "does not exist" in command(dead_job.parent, "report", tmp_path / "none")[1]


def test_the_service_sees_a_deadlock_and_runs_the_command(tmp_path):
    with service(tmp_path, "--on-deadlock", "sed 's/^/piped: /'") as (process, url):
        run_job(tmp_path, "recv")
        read_until(process, "piped: .*rank 1  waits in torch.distributed.recv")
        assert json.loads(get(url + "jobs.json"))["jobs"][0]["state"] == "deadlock"
        assert 'state="deadlock"} 1' in get(url + "metrics")
        assert get(url + "healthz") == "ok\n"


def refusal(*arguments, **headers):
    with pytest.raises(urllib.error.HTTPError) as error:
        get(*arguments, **headers)
    return error.value.code


def test_the_token(tmp_path):
    assert "needs a token" in command(tmp_path, "watch", "--relay-to=127.0.0.1:1")[1]
    with service(tmp_path) as (_, url):
        assert refusal(url + "relay", b"{}") == refusal(url + "status", Host="other.example") == 401
    with service(tmp_path, FREESTEP_TOKEN=TOKEN) as (_, url):
        assert refusal(url + "status") == refusal(url + "metrics", Authorization="Bearer wrong") == 401
        assert refusal(url + "relay", b"{", Authorization=f"Bearer {TOKEN}") == 400
        assert "No job" in command(tmp_path, "status", "--from", url[7:-1], FREESTEP_TOKEN=TOKEN)[1]


@pytest.mark.system
def test_the_page_shows_an_exception_as_text(dead_job, tmp_path):
    browser = ["chromium", "--headless", "--no-sandbox", "--no-proxy-server", f"--user-data-dir={tmp_path}"]
    browser += ["--disable-background-networking", "--virtual-time-budget=3000", "--dump-dom"]
    with service(dead_job.parent, FREESTEP_TOKEN="0" * 16) as (_, url):
        page = subprocess.run([*browser, f"{url}#token={'0' * 16}"], capture_output=True, text=True, timeout=100).stdout
    main = page.partition("<main>")[2].partition("</main>")[0]
    assert "IndexError: &lt;img src=x" in main
    assert "<img" not in main
    for part in ("lost rank", "<rect", "<circle", "<table"):
        assert part in main


@pytest.mark.system
@pytest.mark.parametrize("fault", ["recv", "stop"])
def test_a_job_on_two_hosts_is_diagnosed_through_the_relay(fault, tmp_path):
    with contextlib.ExitStack() as stack:
        hosts = [["ip", "netns", "exec", name] for name in stack.enter_context(two_hosts())]
        services, ranks = [], []
        for index, option in enumerate(["--listen=10.9.0.1:9437", "--relay-to=10.9.0.1:9437"]):
            records, network = tmp_path / str(index), {"MASTER_ADDR": "10.9.0.1", "GLOO_SOCKET_IFNAME": "wire"}
            watch = running([*hosts[index], *FREESTEP, "watch", option], records, FREESTEP_TOKEN=TOKEN)
            services.append(stack.enter_context(watch))
            options = {"mode": "observe", "stall_seconds": 1}
            ranks.append(
                stack.enter_context(rank_of(records, index, 29500, fault, options, 2, hosts[index], **network))
            )
        if fault == "recv":
            for status, output in map(ended, ranks):
                assert status == 70, output
                assert "rank 1  waits in torch.distributed.recv" in output
            return
        read_until(ranks[1], "stopping")
        for each in services:
            read_until(each, "stall: rank 1")
        subprocess.run([*hosts[1], "ip", "link", "set", "wire", "down"], check=True)
        for each in services:
            read_until(each, "the link to .* is cut")
        assert ranks[0].poll() is None
        ranks[1].send_signal(signal.SIGCONT)
