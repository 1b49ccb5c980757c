"""Time scanning and binning against pyarrow, which only reads the same Parquet files. Both use every core."""

import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import click
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs
import pyarrow.parquet as pq

from benchmarks.jobs import DATA_DIRECTORY, TARGET, generate_dense, name_features
from benchmarks.measurement import MB, measure_resources, run_in_subprocess


def generate_strings(n_categories, rng, n_rows):
    """Return two columns with uniformly distributed categories, and two with a long tail."""
    uniform = rng.integers(0, n_categories, (2, n_rows))
    long_tailed = (n_categories ** rng.random((2, n_rows))).astype(np.int64)
    names = pc.binary_join_element_wise("value", pa.array(np.arange(n_categories)).cast(pa.string()), " ")
    return {f"s{index}": names.take(codes) for index, codes in enumerate([*uniform, *long_tailed])}


def generate_timestamps(rng, n_rows):
    """Return eight timestamp columns that span ten years, in four units."""
    seconds = rng.uniform(1.4e9, 1.7e9, (8, n_rows))
    units = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
    return {
        f"t{index}": (seconds[index] * scale).astype(np.int64).view(f"M8[{unit}]")
        for index, (unit, scale) in enumerate([*units.items()] * 2)
    }


def generate_5000_columns(rng, n_rows):
    return name_features(rng.standard_normal((5000, n_rows), np.float32))


# By name: the generator, the rows per file, and the number of files, which --scale multiplies.
DATASETS = {
    "floats": (generate_dense, 250_000, 16),
    "strings-10": (partial(generate_strings, 10), 500_000, 16),
    "strings-1k": (partial(generate_strings, 1000), 500_000, 16),
    "strings-100k": (partial(generate_strings, 100_000), 500_000, 16),
    "strings-1m": (partial(generate_strings, 1_000_000), 500_000, 16),
    "timestamps": (generate_timestamps, 500_000, 16),
    "5000-columns": (generate_5000_columns, 10_000, 4),
    "small-files": (generate_dense, 1000, 2000),
}
MINIO_DATASET = "small-files"


def write_dataset(name, scale):
    generate, n_rows, n_files = DATASETS[name]
    directory = DATA_DIRECTORY / f"reading-{name}-{scale}"
    if not (directory / "_SUCCESS").exists():
        directory.mkdir(parents=True, exist_ok=True)
        for index in range(n_files * scale):
            rng = np.random.default_rng(index)
            table = {TARGET: rng.integers(0, 2, n_rows, np.int8)} | generate(rng, n_rows)
            pq.write_table(pa.table(table), directory / f"part.{index}.parquet")
        (directory / "_SUCCESS").touch()
    return directory


@contextmanager
def start_minio():
    """Run the `minio` program from PATH on loopback, and point the AWS environment variables at it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    os.environ.update(
        dict.fromkeys(["MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"], "off"),
        **dict.fromkeys(["MINIO_ROOT_USER", "AWS_ACCESS_KEY_ID"], "testkey"),
        **dict.fromkeys(["MINIO_ROOT_PASSWORD", "AWS_SECRET_ACCESS_KEY"], "testsecret"),
        AWS_EC2_METADATA_DISABLED="true",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL=f"http://{address}",
    )
    with (
        tempfile.TemporaryDirectory(dir=DATA_DIRECTORY) as directory,
        subprocess.Popen(["minio", "server", directory, "--address", address, "--quiet"]) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://{address}/minio/health/cluster"):
                    break
                time.sleep(0.2)
            yield
        finally:
            server.terminate()


def upload_directory(directory):
    filesystem = fsspec.filesystem("s3")
    filesystem.makedirs("tables", exist_ok=True)
    filesystem.put(str(directory), f"tables/{directory.name}", recursive=True, batch_size=16)
    return f"s3://tables/{directory.name}"


def read_with_pyarrow(url):
    if not url.startswith("s3://"):
        return pq.read_table(url)
    filesystem = pyarrow.fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], region="us-east-1")
    return pq.read_table(url.removeprefix("s3://"), filesystem=filesystem)


def scan_and_bin(url):
    from dasktree import Dataset

    return Dataset(url, TARGET)


def measure_read(function, url, repeat):
    """Return the shortest time, and the MB by which the first run raises peak resident memory."""
    function(f"{url}/part.0.parquet")  # loads modules and kernels
    results = []
    for _ in range(repeat):
        with measure_resources() as result:
            function(url)
        results.append(result)
    return min(result.seconds for result in results), results[0].extra_bytes / MB


@click.command(help=__doc__)
@click.argument("datasets", nargs=-1, type=click.Choice(list(DATASETS)))
@click.option("--scale", "scales", multiple=True, default=[1], help="Multiply the file count by this factor.")
@click.option("--repeat", default=3, help="Report the best of this many runs.")
def main(datasets, scales, repeat):
    print("| dataset | scale | pyarrow, s | dasktree, s | ratio | pyarrow, MB | dasktree, MB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in datasets or DATASETS:
        for scale in scales:
            directory = run_in_subprocess(write_dataset, name, scale)
            uses_minio = name == MINIO_DATASET
            with start_minio() if uses_minio else nullcontext():
                url = run_in_subprocess(upload_directory, directory) if uses_minio else str(directory)
                pyarrow_seconds, pyarrow_memory = run_in_subprocess(
                    measure_read, read_with_pyarrow, url, repeat
                )
                seconds, memory = run_in_subprocess(measure_read, scan_and_bin, url, repeat)
            times = f"{pyarrow_seconds:.2f} | {seconds:.2f} | {seconds / pyarrow_seconds:.1f}"
            print(f"| {name} | {scale} | {times} | {pyarrow_memory:,.0f} | {memory:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
