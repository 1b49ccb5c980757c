"""The learning algorithms, each in its own module or package together with the kernels that only it uses.

A learner is a frozen dataclass whose fields have the names of the estimator's public parameters. Calling it
with a snapshot to resume from, an executor and a progress callback returns the fitted `Ensemble`. It reaches
the rows only through the executor, so the same code runs on threads and on a cluster.

Workers import these modules to unpickle updates and queries, so none of them may import Dask or scikit-learn.

Common terms: a *pass* is one scan of all rows, and a *batch* is a `NodeBatch`, a set of nodes that share
their passes. An *ordered* feature is any feature that is not categorical. A *label* is a class index. An
*entry* of a `BinStatistics` is one non-empty bin of one (node, feature) *pair*, and bin 0 holds the missing
values. `task` describes the columns of the node sums.
"""
