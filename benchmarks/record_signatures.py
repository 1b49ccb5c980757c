"""Record the kernel signatures of a default boosting fit on a cluster, for `dasktree.cli.precompilation`.

The kernels of the scan and the binning are left out, because they depend on the data and are needed first.
"""

import json
import logging
import os
import sys
import tempfile
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from distributed import Client

import dasktree
from benchmarks.jobs import TARGET, generate_mixed
from dasktree.utils.compilation import listen_for_compilation

ROW_COUNT = 50_000
HIGH_CARDINALITY_COLUMN = "s4"  # It needs 16-bit bins, whereas most data has 8-bit bins.


def iter_compiled_signatures():
    """Yield the import path and the argument types of each kernel that this process has compiled."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("dasktree."):
            for name, value in list(vars(module).items()):
                is_defined_here = hasattr(value, "py_func") and value.py_func.__module__ == module_name
                if is_defined_here and not value.targetoptions.get("no_cpython_wrapper"):
                    yield from ((f"{module_name}:{name}", signature) for signature in value.signatures)


def record_fit_signatures(data_path):
    """Return the signatures that a fit compiles after binning, in the order of their first use."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.ERROR}
    with (
        Client(protocol="tcp", processes=False, n_workers=2, threads_per_worker=1, **options),
        dasktree.Dataset(data_path, TARGET, drop=[HIGH_CARDINALITY_COLUMN]) as dataset,
    ):
        binning_signatures, signatures = set(iter_compiled_signatures()), {}

        def add_new_signatures():
            signatures.update(dict.fromkeys(iter_compiled_signatures()))

        with listen_for_compilation(add_new_signatures):
            dasktree.GradientBoostingClassifier(verbose=False).fit(dataset)
        add_new_signatures()
    return [signature for signature in signatures if signature not in binning_signatures]


def main():
    with tempfile.TemporaryDirectory() as directory:
        # Only a cache miss is reported to listeners. Numba reads this setting when it is imported.
        os.environ["NUMBA_CACHE_DIR"] = directory
        os.environ.pop("DASKTREE_COMPILE_ALL_DTYPES", None)
        from dasktree.cli.precompilation import SIGNATURES_PATH
        from dasktree.utils.signatures import encode_type

        data_path = f"{directory}/data.parquet"
        pq.write_table(pa.table(generate_mixed(np.random.default_rng(0), ROW_COUNT)), data_path)
        lines = []
        for kernel_path, argument_types in record_fit_signatures(data_path):
            with suppress(TypeError):  # A kernel that another kernel calls may have a literal argument.
                lines.append(json.dumps([kernel_path, *map(encode_type, argument_types)]) + "\n")
    SIGNATURES_PATH.write_text("".join(lines))
    print(f"Wrote {len(lines)} signatures to {SIGNATURES_PATH}.")


if __name__ == "__main__":
    main()
