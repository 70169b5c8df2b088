"""The `freestep` command."""

import argparse
import sys

from freestep.config import CHOICES


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return number


def _doctor(args: argparse.Namespace) -> int:
    from freestep import doctor

    return doctor.run(args.ranks, args.placement)


def main() -> None:
    parser = argparse.ArgumentParser(prog="freestep")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    about = "describe this machine and installation, and train a tiny job on it"
    doctor = commands.add_parser("doctor", help=about, description=about)
    doctor.add_argument("--ranks", type=positive, help="of the job (default: one for each GPU, or else 2)")
    doctor.add_argument("--placement", choices=CHOICES["placement"], default="auto", help="as in the config")
    doctor.set_defaults(run=_doctor)

    args = parser.parse_args()
    sys.exit(args.run(args))
