"""The example that reproduces the study of exam anomalies."""

import runpy
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from tests.helpers.paths import EXAMPLES_DIRECTORY

study = SimpleNamespace(**runpy.run_path(str(EXAMPLES_DIRECTORY / "exam_anomalies.py")))


def run_example(*arguments):
    return CliRunner().invoke(study.main, list(map(str, arguments)), catch_exceptions=False)


def parse_matrices(output):
    """Yield each confusion matrix in `output`, with the accuracy that is printed above it."""
    for section in output.strip().split("\n\n")[1:]:
        title, _, _, *rows = section.splitlines()
        yield title.split()[-1], np.array([row.split()[-3:] for row in rows], int)


def test_labels_compare_exact_fractions():
    coursework, exam = np.mgrid[:31, :71].reshape(2, -1)
    labels = study.classify_differences(study.scale_marks(coursework, exam, (30, 70)).difference, 0)
    assert (labels == "normal").sum() == 11
    assert np.array_equal(labels == "exam anomaly", 7 * coursework > 3 * exam)
    assert list(study.classify_differences([-5.1, -5, 5, 5.1], 5)) == [
        study.LABELS[index] for index in (0, 1, 1, 2)
    ]


def test_the_study_prints_and_draws_test_confusion_matrices(tmp_path):
    output = run_example("--folds", 2, "--plot", tmp_path / "study.png").output
    assert output.startswith("1,040 training and 260 test rows.")
    matrices = list(parse_matrices(output))
    assert len(matrices) == 3
    for printed, matrix in matrices:
        assert matrix.sum() == 260
        assert printed == f"{np.trace(matrix) / 260:.2%}"
        assert np.trace(matrix) > 0.9 * 260
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_it_takes_a_file_of_marks(tmp_path, suffix):
    path, marks = tmp_path / f"marks.{suffix}", np.arange(40)
    getattr(pd.DataFrame({"CA": marks, "final": 1.5 * marks}), f"to_{suffix}")(path)
    options = "--coursework CA --exam final --coursework-max 40 --exam-max 60 --tolerance 5 --folds 2"
    matrices = [matrix.tolist() for _, matrix in parse_matrices(run_example(path, *options.split()).output)]
    assert matrices == [[[0, 0, 0], [0, 8, 0], [0, 0, 0]]] * 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("coursework,exam\n1,2\n31,2", "'coursework' must be numbers from 0 to 30, but row 2 has 31"),
        ("coursework,exam\n1,absent", "'exam' must be numbers from 0 to 70, but row 1 has absent"),
        ("coursework,exam\n1,", "row 1 has nan"),
        ("ca,exam\n1,2", "no column 'coursework'"),
        ("coursework,exam\n1,2", "need 25 students"),
        ("", "cannot be read"),
    ],
)
def test_bad_marks_are_explained(tmp_path, text, message):
    (tmp_path / "marks.csv").write_text(text)
    result = run_example(tmp_path / "marks.csv")
    assert result.exit_code == 1
    assert message in result.output
