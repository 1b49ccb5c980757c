"""Train and predict, from S3 to S3, on more data than the workers' memory holds.

    python examples/larger_than_memory.py s3://bucket/prefix

It needs the s3 extra, an existing bucket, and the standard S3 settings, such as the AWS_* variables.
By default it writes about 3 GB there, and does not remove them. After an interruption, run it again to
resume.
"""

import click
import dask
import fsspec
import numpy as np
import pandas as pd
from dask.utils import format_bytes, parse_bytes
from distributed import Client

import dasktree

SENSORS = [f"sensor_{index}" for index in range(20)]
ROW_BYTES = 4 * len(SENSORS) + 8 + 1  # float32 sensors, an int64 id and a boolean target
FILE_ROWS = 250_000  # a worker's thread holds one file at a time


def generate_readings(start, stop):
    """Return sensor readings of machines that fail when two sensors agree, or a third is far from zero."""
    rng = np.random.default_rng(start)
    frame = pd.DataFrame(rng.standard_normal((stop - start, len(SENSORS)), np.float32), columns=SENSORS)
    strain = frame.sensor_0 * frame.sensor_1 + frame.sensor_2.abs() + rng.normal(0, 0.3, len(frame))
    return frame.assign(id=np.arange(start, stop), fails=strain > 0.8)


@dask.delayed
def write_readings(directory, start, stop):
    filesystem, path = fsspec.url_to_fs(f"{directory}/{start:012}.parquet")
    if not filesystem.exists(path):
        filesystem.pipe_file(
            path, generate_readings(start, stop).to_parquet(index=False, use_dictionary=False)
        )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("url", metavar="S3_URL")
@click.option("--rows", type=click.IntRange(1_000), default=30_000_000)
@click.option("--rounds", type=click.IntRange(1), default=50)
@click.option("--workers", type=click.IntRange(1), default=2)
@click.option("--memory-limit", type=parse_bytes, default="800MB", metavar="SIZE", help="Per worker.")
@click.option(
    "--scratch", type=click.Path(file_okay=False), help="A directory on local disk for spill files."
)
def main(url, rows, rounds, workers, memory_limit, scratch):
    if not url.startswith("s3://"):
        raise click.BadParameter("it must start with s3://.", param_hint="S3_URL")
    filesystem, path = fsspec.url_to_fs(url)
    if not filesystem.exists(bucket := path.partition("/")[0]):
        raise click.ClickException(f"There is no bucket {bucket!r} that these credentials can read.")
    directory = f"{url.rstrip('/')}/{rows}-rows"
    data_url = f"{directory}/data"
    print(f"{format_bytes(rows * ROW_BYTES)} of data, {format_bytes(workers * memory_limit)} of memory.")

    with Client(
        n_workers=workers,
        threads_per_worker=1,
        memory_limit=memory_limit,
        local_directory=scratch,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    ):
        starts = range(0, rows, FILE_ROWS)
        dask.compute([write_readings(data_url, start, min(start + FILE_ROWS, rows)) for start in starts])

        model = dasktree.GradientBoostingClassifier(n_estimators=rounds, max_depth=6, verbose=True)
        with dasktree.Dataset(data_url, "fails", columns=SENSORS) as binned:
            model.fit(binned, checkpoint=f"{directory}/checkpoint.json")
        model.save(f"{directory}/model.json")

        model.predict_frame(data_url, keep="id").to_parquet(f"{directory}/scores", write_index=False)

    unseen = generate_readings(rows, rows + 10_000)
    print(f"Accuracy on new rows: {model.score(unseen, 'fails'):.3f}")
    print(f"The data, checkpoint, model and scores are in {directory}.")


if __name__ == "__main__":
    main()
