"""Tests of CSV dialects: each file gives the same model as its frame, or an error that names the cause."""

import bz2
import gzip
import lzma
import unicodedata
from compression import zstd

import fsspec
import numpy as np
import pandas as pd
import pytest

import dasktree
from dasktree import Dataset, DecisionTreeClassifier
from tests.helpers.assertions import assert_same_model
from tests.helpers.cli_runner import run_cli_subprocess
from tests.helpers.datasets import make_loans, make_small_estimator
from tests.helpers.small_files import write_csv


@pytest.fixture(scope="module")
def frame():
    frame = make_loans(300)
    return pd.DataFrame(
        {
            "revenu": frame.income.round(2),
            "âge": frame.age,
            "région": frame.region.replace({"r1": "N A", "r2": 'Île "de"; France, 2\nlines', "r3": "#3"}),
            "owner": frame.owner,
            "day": frame.opened.dt.floor("D"),
            "late": np.where(frame.late, "yes", "no"),
        }
    )


def fit_tree(data, target="late", **options):
    return make_small_estimator(DecisionTreeClassifier).fit(Dataset(data, target, **options))


def format_csv(frame, **options):
    return frame.to_csv(index=False, **options)


def surround_data_rows(content, rows):
    """Insert `rows` after the header and again at the end."""
    header, data_rows = content.split("\n", 1)
    return f"{header}\n{rows}{data_rows}{rows}"


CSV_WRITERS = {
    "clean.csv": format_csv,
    "tabs.tsv": lambda frame: format_csv(frame, sep="\t"),
    "semicolons and decimal commas.csv": lambda frame: format_csv(frame, sep=";", decimal=","),
    "bom [and] crlf.CSV": lambda frame: "\ufeff" + format_csv(frame, lineterminator="\r\n"),
    "blank rows.csv": lambda frame: surround_data_rows(format_csv(frame), "\n,,,,,\n"),
    "title.csv": lambda frame: "Prêts, 2024\n\n" + format_csv(frame),
    "all quoted.csv": lambda frame: format_csv(frame, quoting=1),
    "day first.csv": lambda frame: format_csv(frame, date_format="%d/%m/%Y"),
    "month first.csv": lambda frame: format_csv(frame, date_format="%m/%d/%Y"),
    "dotted dates.csv": lambda frame: format_csv(frame, date_format="%d.%m.%Y", sep=";"),
    "null markers.csv": lambda frame: format_csv(
        frame.assign(revenu=frame.revenu.astype(object).fillna("NA"))
    ),
    "decomposed accents.csv": lambda frame: unicodedata.normalize("NFD", format_csv(frame)),
    "pandas index.csv": lambda frame: frame.to_csv(),
    "spaces.txt": lambda frame: (
        format_csv(frame.assign(late=" " + frame.late))
        .replace(",owner,", ", owner ,")
        .replace(",True", ", True")
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CSV_WRITERS)
def test_dialect_variants_give_the_same_model_as_the_frame(frame, name, tmp_path):
    (tmp_path / name).write_bytes(CSV_WRITERS[name](frame).encode())
    assert_same_model(fit_tree(tmp_path / name), fit_tree(frame))


def test_compressed_files_are_read_from_s3(frame, bucket, backend):
    for index in range(3):
        with fsspec.open(f"{bucket}/csv/{index}.csv.gz", "wb") as file:
            file.write(gzip.compress(format_csv(frame[100 * index :][:100]).encode()))
    assert_same_model(fit_tree(f"{bucket}/csv"), fit_tree(frame))


CASES_THAT_NEED_OPTIONS = {
    "latin-1": (
        lambda frame: format_csv(frame).encode("latin-1"),
        "encoding is not UTF-8",
        {"encoding": "latin-1"},
    ),
    "utf-16": (
        lambda frame: format_csv(frame).encode("utf-16"),
        "encoding is not UTF-8",
        {"encoding": "utf-16"},
    ),
    "padded title": (
        lambda frame: "Loans,,,,,\n,,,,,\n" + format_csv(frame),
        "probably a title",
        {"skip": 2},
    ),
    "quoted decimal commas": (
        lambda frame: format_csv(frame, decimal=","),
        r"'revenu' seems to hold numbers, but '\d+,\d+'",
        {"decimal_separator": ","},
    ),
    "thousands": (
        lambda frame: format_csv(frame, float_format="{:,.2f}".format),
        "'revenu' seems to hold numbers",
        {"thousands": ","},
    ),
    "custom null marker": (
        lambda frame: format_csv(frame, na_rep="missing"),
        "'revenu'.*'missing'",
        {"nullstr": "missing"},
    ),
    "month names": (
        lambda frame: format_csv(frame, date_format="%d %b %Y"),
        "'day' seems to hold dates",
        {"dateformat": "%d %b %Y"},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES_THAT_NEED_OPTIONS)
def test_option_suggested_by_the_error_gives_the_same_model_as_the_frame(frame, case, tmp_path):
    write, message, options = CASES_THAT_NEED_OPTIONS[case]
    content = write(frame)
    (path := tmp_path / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=message) as raised:
        fit_tree(path)
    assert next(iter(options)) in str(raised.value)
    assert_same_model(fit_tree(path, csv_options=options), fit_tree(frame))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("d,y\n01/02/2024,0\n03/04/2024,1\n", "'01/02/2024' in column 'd' .* is ambiguous"),
        ("x;y\n1.234;0\n999;1\n", "'1.234' is ambiguous"),
        ("x,y\n1,0\n2,1\n\nSource: a bank\n", "same number of fields"),
        ("x,y\n" + "1,0\n" * 30_000 + "2\n", "a.csv"),
        ("x,x,y\n1,2,0\n", "'x' appears 2 times"),
        ("x,y\n", "no rows"),
        ("", "no column 'y'"),
    ],
    ids=range(7),
)
def test_malformed_file_error_names_the_cause(content, message, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        Dataset(tmp_path, "y")


def test_too_many_columns_error_suggests_parquet(tmp_path):
    pd.DataFrame(np.zeros((3, 6000), int)).add_prefix("c").to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(ValueError, match=r"limit of about 2,000 columns.*Parquet"):
        Dataset(tmp_path, "c0")


def test_quotes_and_fractions_after_the_sniffer_sample_are_parsed(tmp_path):
    (tmp_path / "a.csv").write_text("x,s,empty,y\n" + "1,a,,0\n" * 50_000 + '1.25,"b,c",inf,1\n')
    summary = Dataset(tmp_path, "y").summary()
    assert summary["values"].tolist() == ["1 to 1.25", "a, b,c", "inf to inf"]


def test_column_types_are_resolved_across_files(tmp_path):
    files = [
        "code,x,d,y\n7,NA,01/02/2024,0\n8,,03/02/2024,1\n",
        "y;d;x;code\n0;01/13/2024;1,5;A\n1;01/02/2024;2;7\n",
    ]
    for index, content in enumerate(files):
        (tmp_path / f"{index}.csv").write_text(content)
    days = pd.to_datetime(["2024-01-02", "2024-03-02", "2024-01-13", "2024-01-02"])
    expected_frame = pd.DataFrame(
        {"code": ["7", "8", "A", "7"], "x": [None, None, 1.5, 2], "d": days, "y": [0, 1, 0, 1]}
    )
    pd.testing.assert_frame_equal(Dataset(tmp_path, "y").summary(), Dataset(expected_frame, "y").summary())
    model = fit_tree(tmp_path, "y", columns=["code"])
    assert model.predict(tmp_path / "0.csv").tolist() == model.predict(expected_frame[:2]).tolist()
    kept = model.predict_frame(tmp_path, keep=["code", "x"]).compute()
    assert kept.x.dropna().tolist() == ["NA", "1,5", "2"]


@pytest.mark.slow
def test_zero_padded_codes_stay_strings_and_large_integers_stay_exact(tmp_path):
    (tmp_path / "a.csv").write_text(f"zip,n,y\n007,{2**53},0\n7,{2**53 + 1},1\n")
    for column in ("zip", "n"):
        assert fit_tree(tmp_path, "y", columns=[column]).predict(tmp_path).tolist() == [0, 1]


@pytest.mark.long
def test_cli_reads_csv_with_options(frame, tmp_path):
    path, model = tmp_path / "a.csv", tmp_path / "model.json"
    path.write_text(format_csv(frame, sep=";", decimal=","), "latin-1")
    read_arguments = ["--csv", "encoding=latin-1", "--where", "âge > 30"]
    dataset_arguments = [
        "--target",
        "late = 'yes'",
        "--columns",
        "revenu,day",
        "--time-parts",
        *read_arguments,
    ]
    n_rows = (frame["âge"] > 30).sum()
    assert f"{n_rows} rows and 5 features" in run_cli_subprocess("describe", path, *dataset_arguments)
    run_cli_subprocess("train", path, *dataset_arguments, "--model", "tree", "--out", model)
    run_cli_subprocess("predict", model, path, *read_arguments, "--keep", "late", "--out", tmp_path / "out")
    predictions = pd.read_parquet(tmp_path / "out")
    assert predictions.prediction.tolist() == (frame.late[frame["âge"] > 30] == "yes").tolist()


def test_stray_quotes_do_not_merge_rows(tmp_path):
    rows = [f"n{index % 9},{index % 2}" for index in range(300)]
    rows[100], rows[200] = "'t Hooft,0", "Jones',1"
    (tmp_path / "a.csv").write_text("\n".join(["name,y", *rows]))
    assert Dataset(tmp_path, "y").n_rows == 300
    (tmp_path / "a.csv").write_text("\n".join(["name,y", *rows]).replace("'", '"'))
    with pytest.raises(ValueError, match="seems to hold whole rows"):
        Dataset(tmp_path, "y")
    assert Dataset(tmp_path, "y", csv_options={"quote": ""}).n_rows == 300


def test_row_with_extra_fields_is_not_taken_as_the_header(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n" + "1,0\n" * 50 + "1,2,0\n")
    with pytest.raises(ValueError, match=r"Line 52 .* a different number of fields"):
        Dataset(tmp_path, "y")


def test_similar_codes_and_space_padded_categories_stay_distinct(tmp_path):
    frame = pd.DataFrame({"code": ["1.1", "1.10"], "padded": ["a ", "a"], "y": [0, 1]})
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert fit_tree(tmp_path, "y", categorical="code", columns="code").predict(frame).tolist() == [0, 1]
    assert fit_tree(frame, "y", columns="padded").predict(tmp_path).tolist() == [0, 1]


def test_headerless_csv_does_not_lose_its_first_row(tmp_path):
    X, path = np.random.default_rng(0).normal(size=(20, 2)).round(3), tmp_path / "test.csv"
    np.savetxt(path, X, fmt="%.3f", delimiter=",")
    model = DecisionTreeClassifier().fit(X, X[:, 0] > 0)
    for read in (model.predict, dasktree.IsolationForest().fit):
        with pytest.raises(ValueError, match="may have no header"):
            read(path)
    predictions = model.predict_frame(path, csv_options={"header": False}).compute().prediction
    assert predictions.tolist() == (X[:, 0] > 0).tolist()
    pd.DataFrame(X).to_csv(path, index=False)
    assert model.predict(path).tolist() == (X[:, 0] > 0).tolist()


def test_header_may_omit_the_row_names_column_as_in_r(tmp_path):
    rows = [f'"{index + 1}",{index + 7}.5,{index + 40},"{"uv"[index % 2]}"' for index in range(30)]
    with Dataset(write_csv(tmp_path, '"a","b","y"', rows), "y") as data:
        assert data.n_rows == 30
        assert data.summary()["values"].to_dict() == {"a": "7.5 to 36.5", "b": "40 to 69"}


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["zip", "gz", "bz2", "xz"])
def test_compressed_csv_is_read(tmp_path, suffix):
    frame, path = pd.DataFrame({"x": np.arange(20), "y": np.arange(20) > 9}), tmp_path / f"a.csv.{suffix}"
    frame.to_csv(path, index=False)
    assert_same_model(DecisionTreeClassifier().fit(path, "y"), DecisionTreeClassifier().fit(frame, "y"))


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstd)])
def test_truncated_compressed_csv_is_an_error(tmp_path, suffix, module):
    content = module.compress(b"x,y\n" + b"".join(b"%d,1\n" % index for index in range(5000)))
    (path := tmp_path / f"a.csv.{suffix}").write_bytes(content)
    assert Dataset(path, "y").n_rows == 5000
    path.write_bytes(content[:-9])
    with pytest.raises(ValueError, match=rf"Cannot read .*a\.csv\.{suffix}"):
        Dataset(path, "y")


def test_gzip_checksum_is_verified(tmp_path):
    content = gzip.compress(b"x,y\n" + b"1,0\n2,1\n" * 50, compresslevel=0)
    (path := tmp_path / "a.csv.gz").write_bytes(content.replace(b"2,1\n", b"2,0\n", 1))
    with pytest.raises(ValueError, match=r"a\.csv\.gz.*CRC"):
        Dataset(path, "y")
