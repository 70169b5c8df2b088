"""The `freestep` command."""

import argparse
import os
import sys
import urllib.parse
from pathlib import Path
from typing import Any, NoReturn

from freestep.config import CHOICES


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return number


def _doctor(args: argparse.Namespace) -> int:
    from freestep import doctor

    return doctor.run(args.ranks, args.placement)


def _become(name: str, *arguments: object) -> NoReturn:
    program = str(Path(__file__).with_name(name))
    os.execv(program, [program, *map(str, arguments)])


def _service(*arguments: object) -> int:
    """The rest is a C++ program, which takes all its arguments by position."""
    _become("freestep-watch", *arguments)


def bench() -> None:
    _become("freestep-bench", *sys.argv[1:])


def _address(text: str) -> tuple[str, int]:
    parts = urllib.parse.urlsplit(f"//{text}")
    if not parts.hostname or parts.port is None:
        raise ValueError(text)
    return parts.hostname, parts.port


_address.__name__ = "HOST:PORT"


def _watch(args: argparse.Namespace) -> int:
    if args.token_file:
        with args.token_file as file:
            os.environ["FREESTEP_TOKEN"] = file.read().strip()
    return _service("watch", *args.listen, *(args.relay_to or ("", 0)), args.on_deadlock)


def _add_watchdog_commands(commands: Any) -> None:
    about = "serve a status page, JSON and metrics for this user's jobs on this host"
    watch = commands.add_parser("watch", help=about, description=about)
    address = {"type": _address, "metavar": "HOST:PORT"}
    watch.add_argument("--listen", **address, default="127.0.0.1:9437", help="default: %(default)s")
    watch.add_argument("--relay-to", **address, help="the freestep watch that joins the hosts of a job")
    watch.add_argument("--on-deadlock", metavar="COMMAND", default="", help="gets the report on standard input")
    watch.add_argument(
        "--token-file",
        type=argparse.FileType(encoding="utf-8-sig"),
        help="or set FREESTEP_TOKEN; needed to relay, and to listen on any address but loopback",
    )
    watch.set_defaults(run=_watch)

    about = "show this user's jobs on this host"
    status = commands.add_parser("status", help=about, description=about)
    status.add_argument("--from", dest="server", **address, help="ask a freestep watch, which knows other hosts too")
    status.set_defaults(run=lambda args: _service("status", *(args.server or ("", 0))))

    about = "explain a job from its flight records"
    report = commands.add_parser("report", help=about, description=about)
    report.add_argument("path", help="the job's folder, or one record in it")
    report.add_argument("--trace", metavar="FILE", default="", help="also write a new file for ui.perfetto.dev")
    report.set_defaults(run=lambda args: _service("report", args.path, args.trace))


def main() -> None:
    parser = argparse.ArgumentParser(prog="freestep")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    about = "describe this machine and installation, and train a tiny job on it"
    doctor = commands.add_parser("doctor", help=about, description=about)
    doctor.add_argument("--ranks", type=positive, help="of the job (default: one for each GPU, or else 2)")
    doctor.add_argument("--placement", choices=CHOICES["placement"], default="auto", help="as in the config")
    doctor.set_defaults(run=_doctor)

    _add_watchdog_commands(commands)

    commands.add_parser("bench", help="time all-gather and reduce-scatter, beside MPI and NCCL")
    if sys.argv[1:2] == ["bench"]:
        _become("freestep-bench", *sys.argv[2:])

    args = parser.parse_args()
    sys.exit(args.run(args))
