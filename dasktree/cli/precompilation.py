"""Compiles kernels in a background process while the first run of `dasktree train` reads its data.

A fit needs its kernels one after another, so its workers alone compile on one core. The background process
compiles the recorded signatures of a typical fit into the shared cache, starting with the last that the fit
needs. An outdated record only loses that speedup. `make kernel-signatures` records the signatures again.
"""

import json
import os
import pkgutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dasktree.utils.compilation import listen_for_compilation
from dasktree.utils.signatures import decode_type

SIGNATURES_PATH = Path(__file__).with_name("kernel_signatures.jsonl")
"""Each line has a kernel's import path and then its encoded argument types, in the order of first use."""


@contextmanager
def precompile_on_cache_miss() -> Iterator[None]:
    """Start the background process when the first kernel is compiled in this context, and kill it on exit."""
    start_lock, has_started = threading.Lock(), False

    def start_once() -> None:
        nonlocal has_started
        with start_lock, suppress(OSError):  # The fit compiles the kernels itself if no process can start.
            if not has_started:
                has_started = True
                process = stack.enter_context(_start_process())
                stack.callback(process.kill)

    with ExitStack() as stack, listen_for_compilation(start_once):
        yield


def _start_process() -> subprocess.Popen[bytes]:
    # With -P and this process's search path, it imports the same dasktree, whatever the working directory is.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, SIGNATURES_PATH],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def compile_recorded_signatures(path: Path) -> None:
    """Compile the signatures in the file at `path` in reverse order, and skip those that are outdated."""
    for line in reversed(path.read_text().splitlines()):
        kernel_path, *argument_types = json.loads(line)
        with suppress(Exception):
            pkgutil.resolve_name(kernel_path).compile(tuple(map(decode_type, argument_types)))


if __name__ == "__main__":
    compile_recorded_signatures(Path(sys.argv[1]))
