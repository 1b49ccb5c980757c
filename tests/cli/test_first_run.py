"""The command's behavior when its kernels are not cached yet."""

import json
import os
import subprocess
from contextlib import suppress

import numpy as np
import pandas as pd
import psutil
import pytest

from dasktree.cli import precompilation
from dasktree.utils.compilation import notify_compilation_listeners
from tests.helpers.cli_runner import CLI_COMMAND, get_error_lines
from tests.helpers.clusters import wait_until


@pytest.mark.long
def test_only_the_first_run_reports_that_workers_are_compiling(tmp_path):
    pd.DataFrame({"x": np.linspace(0, 1, 1000)}).to_parquet(tmp_path / "data.parquet")
    command = [*CLI_COMMAND, "describe", tmp_path / "data.parquet", "--workers", "2"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "DASKTREE_COMPILE_ALL_DTYPES": ""}
    for expected_count in (1, 0):
        log = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
        assert log.count("Compiling kernels") == expected_count
        assert get_error_lines(log) == []


def find_background_processes():
    command_lines = {}
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            command_lines[child] = child.cmdline()
    return [child for child, command_line in command_lines.items() if precompilation.__name__ in command_line]


@pytest.mark.slow
def test_cache_miss_starts_one_process_that_fills_the_cache(tmp_path, monkeypatch):
    record = ["dasktree.utils.arrays:_take_elements"]
    record += [["array", dtype, 1, "C", False, True] for dtype in ("uint16", "int32", "uint16")]
    (tmp_path / "signatures.jsonl").write_text(json.dumps(record))
    monkeypatch.setattr(precompilation, "SIGNATURES_PATH", tmp_path / "signatures.jsonl")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("DASKTREE_COMPILE_ALL_DTYPES")
    with precompilation.precompile_on_cache_miss():
        assert find_background_processes() == []
        notify_compilation_listeners()
        notify_compilation_listeners()
        assert len(find_background_processes()) == 1
        wait_until(lambda: any(tmp_path.rglob("*_take_elements*.nbc")))


def test_background_process_ends_with_the_command():
    with precompilation.precompile_on_cache_miss():
        notify_compilation_listeners()
        (process,) = find_background_processes()
    assert not process.is_running()
