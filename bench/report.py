"""The figures of bench.train, as text and as a plot."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from bench.engines import ENGINES, PEERS

Result = tuple[dict[str, float], str]  # the figures of one job, and what they were measured on


@dataclass(frozen=True)
class Table:
    workload: str
    measured_on: str
    medians: dict[str, dict[str, float]]  # by engine and figure

    @staticmethod
    def of(workload: str, runs: dict[str, list[Result]]) -> "Table":
        medians = {
            engine: {name: statistics.median(figures[name] for figures, _ in rounds) for name in rounds[0][0]}
            for engine, rounds in runs.items()
        }
        return Table(workload, next(iter(runs.values()))[0][1], medians)

    @property
    def steps(self) -> dict[str, float]:
        return {engine: figures["ms/step"] for engine, figures in self.medians.items() if "ms/step" in figures}

    def _ratios(self, engine: str) -> dict[str, float]:
        steps, ratios = self.steps, {}
        if peers := [steps[peer] for peer in PEERS if peer in steps]:
            ratios["over best peer"] = min(peers) / steps[engine]
        if {"stock", "floor"} <= steps.keys():
            ratios["overhead/stock's"] = (steps[engine] - steps["floor"]) / (steps["stock"] - steps["floor"])
        return ratios

    def __str__(self) -> str:
        first = next(iter(self.medians))
        titles = "".join(f"{name:>20}" for name in self.medians[first] | self._ratios(first))
        lines = ["", f"{self.workload:16}{titles}  on {self.measured_on}"]
        for engine, figures in self.medians.items():
            measured = "".join(f"{value:20.0f}" for value in figures.values())
            lines.append(
                f"  {engine:14}{measured}" + "".join(f"{each:20.2f}" for each in self._ratios(engine).values())
            )
        return "\n".join(lines)


def plot(tables: list[Table], ranks: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1.5 + 0.75 * max(len(tables), 6), 3.4), layout="constrained")
    axes = figure.subplots()
    colours = ("#555555", "#999999", "#d9a441", "#1f6fd0", "#b9dcb0")
    for slot, (engine, colour) in enumerate(zip(ENGINES, colours, strict=True)):
        bars = {
            at + 0.16 * (slot - 2): min(table.steps.values()) / table.steps[engine]
            for at, table in enumerate(tables)
            if engine in table.steps
        }
        if bars:
            axes.bar(list(bars), list(bars.values()), 0.16, color=colour, label=engine)
    axes.set_xticks(range(len(tables)), [table.workload.replace("-", "\n", 1) for table in tables])
    axes.set_ylabel("speed, as a share of the fastest")
    axes.set_title(f"{ranks} rank(s) on {tables[0].measured_on}")
    figure.legend(loc="outside lower center", ncols=len(ENGINES), frameon=False)
    figure.savefig(path, dpi=110)
