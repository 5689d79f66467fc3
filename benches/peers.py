#!/usr/bin/env python3
"""Times DuckDB, cudf-polars and cuDF on the benchmarks' own files and queries.

Prints `case<TAB>ms<TAB>engine`, under the names that the other benchmarks give their cases. Each
command imports only the engine that it times. A case is not run again once it has taken
$SECONDS_A_CASE (10).
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

QUERIES = Path(__file__).parent.parent / "sql"
TPCH_TABLES = ["customer", "lineitem", "nation", "orders", "part", "partsupp", "region", "supplier"]
SUPPLIERS_AT_SCALE_1 = 10_000
TPCH_RUNS = 3
RUNS = 5
ENOUGH_MS = 1000 * float(os.environ.get("SECONDS_A_CASE", "10"))

# In version 26.10, the benchmark expects an option that its in-memory engine is not given.
POLARS_BENCHMARK = """
import runpy, polars
make = polars.GPUEngine.__init__
def with_options(engine, **options):
    make(engine, **options)
    engine.config.setdefault("executor_options", {})
polars.GPUEngine.__init__ = with_options
runpy.run_module("cudf_polars.streaming.benchmarks.pdsh", run_name="__main__")
"""

Work = Callable[[], object]


def first_and_median(work: Work, runs: int) -> tuple[float, float]:
    """The ms of a first run, and the median of so many after it, or of fewer if they are slow."""
    times: list[float] = []
    while len(times) <= runs and sum(times[1:]) < ENOUGH_MS:
        start = time.perf_counter()
        work()
        times.append((time.perf_counter() - start) * 1e3)
    return times[0], statistics.median(times[1:])


def print_case(case: str, ms: float, engine: str) -> None:
    print(f"{case}\t{ms:.4f}\t{engine}", flush=True)


def open_duckdb(folder: Path, tables: Iterable[str], is_loaded: bool) -> Any:
    """A database in memory, with the tables either loaded or as views of their files."""
    import duckdb

    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    database.execute("set parquet_metadata_cache = true")
    for table in tables:
        file = folder / f"{table}.parquet"
        rows = database.read_parquet(str(file if file.exists() else folder / table / "*.parquet"))
        (rows.create if is_loaded else rows.create_view)(table)
    return database


def drain(database: Any, sql: str) -> None:
    for _ in database.sql(sql).to_arrow_reader():
        pass


def tpch_scale(folder: Path) -> float:
    suppliers = open_duckdb(folder, ["supplier"], is_loaded=False).sql("from supplier")
    return len(suppliers) / SUPPLIERS_AT_SCALE_1


def print_tpch(scale: float, case: str, times: list[tuple[float, float]], engine: str) -> None:
    if len(times) != 22:
        sys.exit(f"{engine} answered {len(times)} of the 22 queries")
    first, median = map(sum, zip(*times, strict=True))
    if case == "files":
        print_case(f"tpch/sf{scale:g}/first", first, engine)
    print_case(f"tpch/sf{scale:g}/{case}", median, engine)


def duckdb_tpch(folder: Path) -> None:
    """TPC-H in DuckDB, from the files and with its tables loaded"""
    scale = tpch_scale(folder)
    texts = [file.read_text() for file in sorted(QUERIES.glob("tpch/q*.sql"))]
    texts[10] = texts[10].replace("0.0001", f"{0.0001 / scale:.10f}".rstrip("0"))
    for case in ("files", "resident"):
        database = open_duckdb(folder, TPCH_TABLES, is_loaded=case == "resident")
        times = [first_and_median(partial(drain, database, sql), TPCH_RUNS) for sql in texts]
        print_tpch(scale, case, times, "DuckDB")


def polars_tpch(folder: Path) -> None:
    """TPC-H in cudf-polars, by the benchmark that it ships"""
    scale = tpch_scale(folder)
    # Its faster engine needs all of a query's data to fit on the card.
    frontend = "in-memory" if scale <= 10 else "spmd"
    with tempfile.NamedTemporaryFile("r") as results:
        benchmark = [sys.executable, "-c", POLARS_BENCHMARK, "all"]
        benchmark += ["--path", str(folder), "--scale", f"{scale:g}", "--frontend", frontend]
        benchmark += ["--iterations", str(1 + TPCH_RUNS), "--output", results.name]
        subprocess.run([*benchmark, "--no-print-results"], check=True, stdout=sys.stderr)
        queries = json.load(results)["records"].values()
    runs = [[run["duration"] * 1e3 for run in query] for query in queries]
    times = [(first, statistics.median(later)) for first, *later in runs]
    print_tpch(scale, "files", times, "cudf-polars")


def duckdb_wide(folder: Path) -> None:
    """the wide benchmark in DuckDB, from the files and with its tables loaded"""
    tables = [table.stem for table in folder.glob("*.parquet")]
    for case in ("files", "resident"):
        database = open_duckdb(folder, tables, is_loaded=case == "resident")
        for file in sorted(QUERIES.glob("wide/*.sql"), reverse=True):
            for name, sql in re.findall(r"-- (\S+)\n([^;]+);", file.read_text()):
                _, ms = first_and_median(partial(drain, database, sql), RUNS)
                print_case(f"{file.stem}/{name}/sql/{case}", ms, "DuckDB")
        database.close()


def lineitem_files(folder: Path) -> None:
    """write lineitem.parquet again beside itself, as pyarrow and DuckDB save it"""
    import pyarrow.parquet as pq

    rows = pq.read_table(folder / "lineitem.parquet")
    for codec in ("snappy", "zstd", "none"):
        pq.write_table(rows, folder / f"lineitem-pyarrow-{codec}.parquet", compression=codec)
    table = open_duckdb(folder, ["lineitem"], is_loaded=False).sql("from lineitem")
    table.write_parquet(str(folder / "lineitem-duckdb-snappy.parquet"))


def start_cudf() -> Callable[[str, Work], None]:
    """Gives cuDF a pool of memory, as it is fastest, and returns what times a case."""
    import rmm
    from rmm.pylibrmm.stream import DEFAULT_STREAM

    rmm.reinitialize(pool_allocator=True)

    def time_case(case: str, work: Work) -> None:
        def finished() -> None:
            work()
            DEFAULT_STREAM.synchronize()

        print_case(case, first_and_median(finished, RUNS)[1], "cuDF")

    return time_case


def cudf_scan(folder: Path) -> None:
    """cuDF's read_parquet of each file, from the page cache and from device memory"""
    import rmm
    from pylibcudf.io import SourceInfo, parquet

    def read(source: object) -> object:
        options = parquet.ParquetReaderOptions.builder(SourceInfo([source]))
        return parquet.read_parquet(options.build())

    time_case = start_cudf()
    for file in sorted(folder.glob("*.parquet")):
        time_case(f"scan/{file.stem}", partial(read, str(file)))
        on_device = rmm.DeviceBuffer.to_device(file.read_bytes())
        time_case(f"decode/{file.stem}", partial(read, on_device))


def cudf_partition(_: Path) -> None:
    """cuDF's partition and hash_partition"""
    import numpy as np
    import pyarrow as pa
    from pylibcudf import Column, Table, partitioning

    random, time_case = np.random.default_rng(0), start_cudf()

    def column(kind: str, rows: int) -> object:
        if kind == "int64":
            return pa.array(random.integers(1 << 62, size=rows))
        ends = random.integers(int(kind.removeprefix("string")) + 1, size=rows).cumsum()
        offsets = np.insert(ends, 0, 0).astype(np.int32)
        letters = random.integers(ord("a"), ord("z") + 1, size=ends[-1], dtype=np.uint8)
        return pa.Array.from_buffers(
            pa.utf8(), rows, [None, *map(pa.py_buffer, (offsets, letters))]
        )

    shapes = [(1, 1, "int64"), (100, 1, "int64"), (100, 4, "int64")]
    shapes += [(1, 2, "string128"), (10, 2, "string128"), (10, 2, "string8")]
    for millions, width, kind in shapes:
        rows, shape = millions * 10**6, f"{millions}M-{width}x{kind}"
        table = Table([Column.from_arrow(column(kind, rows)) for _index in range(width)])
        for count in (2, 256):
            ids = Column.from_arrow(pa.array(random.integers(count, size=rows, dtype=np.int32)))
            by_map = partial(partitioning.partition, table, ids, count)
            time_case(f"partition/map/{shape}/{count}", by_map)
            by_hash = partial(partitioning.hash_partition, table, [0], count)
            time_case(f"partition/hash/{shape}/{count}", by_hash)


def main() -> None:
    # cuDF reads the page cache fastest through many threads of its own.
    os.environ.setdefault("KVIKIO_COMPAT_MODE", "on")
    os.environ.setdefault("KVIKIO_NTHREADS", str(os.cpu_count()))
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for run in (duckdb_tpch, polars_tpch, duckdb_wide, lineitem_files, cudf_scan, cudf_partition):
        command = commands.add_parser(run.__name__.replace("_", "-"), help=run.__doc__)
        command.set_defaults(run=run, folder=Path())
        if run is not cudf_partition:
            command.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    arguments.run(arguments.folder)


if __name__ == "__main__":
    main()
