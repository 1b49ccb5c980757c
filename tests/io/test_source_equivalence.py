"""Tests that a model trained from any source predicts identically from every source with the same values."""

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dasktree
from dasktree import DecisionTreeRegressor

ROW_COUNT = 120
STRINGS = ["wood", " wire", "wire", "brick ", "Île", "I\u0302le", 'say "hi"', "a,b", "7", "yes"]


def generate_times(rng, unit):
    return np.datetime64("2021-03-01", unit) + rng.integers(0, 40, ROW_COUNT) * 37


GENERATORS = {
    "integer": lambda rng: rng.integers(-20, 20, ROW_COUNT),
    "decimal": lambda rng: rng.normal(size=ROW_COUNT).round(1),
    "price": lambda rng: rng.lognormal(8, 2, ROW_COUNT).round(2),
    "boolean": lambda rng: rng.random(ROW_COUNT) < 0.5,
    "word": lambda rng: rng.choice(STRINGS, ROW_COUNT),
    "answer": lambda rng: rng.choice(["yes", "no"], ROW_COUNT),
    "code": lambda rng: rng.choice(["01", "02", "17", "2A", "2B"], ROW_COUNT),
    "date": lambda rng: generate_times(rng, "D"),
    "timestamp": lambda rng: generate_times(rng, "s"),
}


def generate_table(rng):
    """Return a table whose target differs in every row, so that a full tree depends on every value."""
    columns = {}
    for index, generator_name in enumerate(rng.choice(list(GENERATORS), rng.integers(2, 5))):
        is_null = rng.random(ROW_COUNT) < rng.choice([0, 0.15])
        columns[f"{generator_name}_{index}"] = pa.array(GENERATORS[generator_name](rng), mask=is_null)
    return pa.table(columns | {"y": rng.permutation(ROW_COUNT)})


def create_sources(table, directory, null_marker):
    csv_path, parquet_path = directory / "data.csv", directory / "data.parquet"
    frame = table.to_pandas(integer_object_nulls=True)
    frame.to_csv(csv_path, index=False, na_rep=null_marker)
    pq.write_table(table, parquet_path, row_group_size=50)
    return {
        "csv": csv_path,
        "read_csv": pd.read_csv(csv_path),
        "parquet": parquet_path,
        "arrow": table,
        "pandas": table.to_pandas(),
        "polars": pl.read_parquet(parquet_path),
        "dask": dd.from_pandas(table.to_pandas(types_mapper=pd.ArrowDtype), 3),
        "duckdb": duckdb.from_arrow(table).to_arrow_table(),
    }


def cast_to_float32(table):
    fields = [
        field.with_type(pa.float32()) if field.type == pa.float64() else field for field in table.schema
    ]
    return table.cast(pa.schema(fields))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_every_source_gives_the_same_predictions(seed, tmp_path):
    rng = np.random.default_rng(seed)
    table = generate_table(rng)
    sources = create_sources(table, tmp_path, rng.choice(["", "NA", "null"]))
    for training_name, training_source in (sources | {"float32": cast_to_float32(table)}).items():
        DecisionTreeRegressor().fit(training_source, "y").save(tmp_path / "model.json")
        model = dasktree.load(tmp_path / "model.json")
        expected = np.asarray(model.predict(training_source))
        # Each training row reaches the leaf that holds it, so the residuals of each leaf sum to zero.
        residuals = pd.Series(table["y"].to_numpy() - expected).groupby(expected).sum()
        np.testing.assert_allclose(residuals, 0, atol=1e-9, err_msg=training_name)
        for name, source in sources.items():
            np.testing.assert_array_equal(model.predict(source), expected, f"{training_name} to {name}")
        relations = [duckdb.from_arrow(table)]
        if training_name == "csv":
            relations.append(duckdb.read_csv(str(sources["csv"])))
        for relation in relations:
            sql_predictions = relation.project(f"{model.to_sql()} AS prediction").fetchnumpy()["prediction"]
            np.testing.assert_allclose(
                sql_predictions, expected, rtol=1e-12, err_msg=f"{training_name} to SQL"
            )
