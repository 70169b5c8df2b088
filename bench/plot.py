"""Draws the bandwidth curves of `freestep bench --json`."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def _size(size: float, _: object) -> str:
    power = min((max(int(size), 1).bit_length() - 1) // 10, 3)
    return f"{size / 1024**power:g}{['', 'K', 'M', 'G'][power]}"


def draw(report: dict[str, Any]) -> Figure:
    curves: dict[str, dict[str, list[tuple[int, float]]]] = {}
    # One rank has no bus.
    column = "busbw" if report["ranks"] > 1 else "algbw"
    for row in report["results"]:
        curves.setdefault(row["operation"], {}).setdefault(row["transport"], []).append((row["size"], row[column]))
    figure = Figure(figsize=(5 * len(curves), 4), layout="constrained")
    figure.suptitle(f"{report['remarks'][0]}, {report['type']}", parse_math=False)
    for index, (operation, transports) in enumerate(curves.items()):
        axes = figure.add_subplot(1, len(curves), index + 1, title=operation, xlabel="bytes", ylabel=f"{column} (GB/s)")
        for transport, points in transports.items():
            sizes, rates = zip(*points, strict=True)
            axes.plot(sizes, rates, "k:" if transport == "copy" else ".-", label=transport)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(_size)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON")
    parser.add_argument("picture", help="a .png, .svg or .pdf file to write")
    args = parser.parse_args()
    try:
        figure = draw(json.loads(args.results.read_bytes()))
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"cannot read {args.results} as the output of freestep bench --json: {error!r}")
    figure.savefig(args.picture)


if __name__ == "__main__":
    main()
