#!/usr/bin/env python3
"""Sums up files of the lines that the benchmarks print: `case<TAB>ms<TAB>remarks`."""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

WORST_CASES = 5
# A case that loses less is not slower.
NOISE_MS = 2.0
OURS = "datafusion-cuda"
# Stock DataFusion has no rows on a device, and no kernels to cache.
STOCK_INTERFACES = {"device": "sql", "cold": "shell"}
TPCH_PANELS = {
    "From Parquet files": ("/off", "/files"),
    "With the data loaded": ("/resident",),
    "First run, from the files": ("/first",),
}


class Line(NamedTuple):
    case: str
    ms: float
    remarks: str


class Gap(NamedTuple):
    ours: Line
    their_ms: float

    def speed(self) -> float:
        return self.their_ms / self.ours.ms


def read(file: Path) -> list[Line]:
    rows = (line.split("\t") for line in file.read_text().splitlines() if "\t" in line)
    return [Line(case, float(ms), remarks) for case, ms, remarks in rows]


def print_gaps(peer: str, gaps: list[Gap]) -> None:
    groups: defaultdict[str, list[float]] = defaultdict(list)
    for gap in gaps:
        query_set, _query, interface, engine = gap.ours.case.split("/")
        groups[f"{query_set}/*/{interface}/{engine}"].append(gap.speed())
    print(f"Speed as a multiple of {peer}'s, by geometric mean")
    for group, speeds in groups.items():
        print(f"  {group:44} {geometric_mean(speeds):6.2f}x  of {len(speeds)} queries")
    slower = [gap for gap in gaps if gap.ours.ms > gap.their_ms + NOISE_MS]
    print(f"The worst of the {len(slower)} cases in {len(gaps)} that lose over {NOISE_MS:g} ms")
    for gap in sorted(slower, key=Gap.speed)[:WORST_CASES]:
        times = f"{gap.ours.ms:.1f} ms against {gap.their_ms:.1f}"
        print(f"  {gap.ours.case:44} {gap.speed():6.2f}x  {times}; {gap.ours.remarks}")


def stock_case(ours: Line) -> str:
    query_set, query, interface, _engine = ours.case.split("/")
    return f"{query_set}/{query}/{STOCK_INTERFACES.get(interface, interface)}/stock"


def wide(results: Path, duckdb: Path | None) -> None:
    lines = read(results)
    stock = {line.case: line.ms for line in lines if line.case.endswith("/stock")}
    ours = [line for line in lines if line.case not in stock]
    gaps = [Gap(line, stock[case]) for line in ours if (case := stock_case(line)) in stock]
    print_gaps("stock DataFusion", gaps)
    if duckdb:
        theirs = {line.case: line.ms for line in read(duckdb)}
        print_gaps("DuckDB", [Gap(line, theirs[line.case]) for line in ours if line.case in theirs])


def chart(results: Path, picture: Path) -> None:
    import matplotlib.pyplot as plt

    lines = sorted(read(results), key=lambda line: -line.ms)
    for_panel = {
        title: [line for line in lines if line.case.endswith(cases)]
        for title, cases in TPCH_PANELS.items()
    }
    panels = {title: bars for title, bars in for_panel.items() if bars}
    heights = [len(bars) for bars in panels.values()]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": OURS})
    figure, axes = plt.subplots(
        len(panels),
        sharex=True,
        squeeze=False,
        height_ratios=heights,
        figsize=(7, 1 + 0.3 * (sum(heights) + len(panels))),
        layout="constrained",
    )
    for (title, bars), axis in zip(panels.items(), axes[:, 0], strict=True):
        colors = ["#2f8f46" if bar.remarks == OURS else "#9aa0a6" for bar in bars]
        drawn = axis.barh([b.remarks for b in bars], [b.ms / 1e3 for b in bars], color=colors)
        axis.bar_label(drawn, fmt="%.2f s", padding=3)
        axis.set_title(title, loc="left", fontsize=10)
        axis.set_xticks([])
        axis.margins(x=0.12)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    scale = lines[0].case.split("/")[1].removeprefix("sf")
    figure.suptitle(f"TPC-H at scale factor {scale}: the sum of the 22 queries")
    figure.savefig(picture, metadata={"Date": None} if picture.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("wide", help="rank the wide benchmark's gaps")
    command.add_argument("results", type=Path)
    command.add_argument("duckdb", type=Path, nargs="?", help="what peers.py printed")
    command.set_defaults(run=wide)
    command = commands.add_parser("chart", help="draw TPC-H at one scale factor")
    command.add_argument("results", type=Path)
    command.add_argument("picture", type=Path)
    command.set_defaults(run=chart)
    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)


if __name__ == "__main__":
    main()
