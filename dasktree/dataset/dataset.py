"""The public `Dataset` class: training data that is read and binned once, and views of it.

Other modules work with the `BinnedData` that a `Dataset` wraps, which `get_binned_data` returns.
"""

import operator
from collections.abc import Mapping
from functools import reduce
from numbers import Integral, Real
from typing import Any, Self

import pandas as pd

from dasktree.data.subsets import RowSet
from dasktree.dataset.binned_data import BinnedData
from dasktree.dataset.inputs import ColumnNames, StorageOptions
from dasktree.dataset.loading import DatasetOptions, load_binned_data
from dasktree.dataset.row_selection import filter_rows, split_rows
from dasktree.explain.formatting import PlainText
from dasktree.io.filters import Filters
from dasktree.utils.docstrings import fill_docstring

_MAX_FOLDS = 1000


@fill_docstring
class Dataset:
    """Training data that is read and binned once, and can then be used for any number of fits.

    If a Dask client exists, files and Dask collections are binned on its workers and stay there. Other data
    is binned in this process. Bins that do not fit in memory are spilled to local disk. They are freed by
    `close`, at the end of a `with` block, or by garbage collection. `where`, `select`, `drop`, `split` and
    `folds` return views, which share the bins.

    Parameters
    ----------
    data : path, DataFrame or array-like
        $data_formats
    target : str or array-like of shape (n_rows,), default=None
        A column name, an SQL expression, or one value per row. Every estimator except `IsolationForest`
        requires it. Rows whose target is null are dropped, and counted in `n_unlabelled`. The columns that an
        expression reads are not features, unless `columns` names some but not all of them.
    columns : str or list of str, default=None
        The feature columns. The default is every column except the target, the weight, the offset and a
        stored pandas index. The columns of an array are given by index.
    drop : str or list of str, default=None
        Columns to exclude from the features.
    categorical : str or list of str, default=None
        Numeric columns to treat as categorical, and ordered categoricals whose order is to be ignored.
        String columns are always categorical.
    weight : str or array-like of shape (n_rows,), default=None
        The sample weights, as a column name, an SQL expression, or one value per row. A row of weight zero is
        dropped, but its class remains one of the model's classes.
    offset : str, default=None
        A column name or an SQL expression that gradient boosting adds to each row's raw prediction, both in
        training and in prediction. The columns that an expression reads are not features, unless `columns`
        names them.
    $filters
    time_parts : bool, str or list of str, default=False
        The timestamp columns whose hour, weekday and month are added as features. True selects all.
    max_bins : int, default=None
        The maximum number of bins for an ordered feature, from 2 to 65,534. The default is 255, or one bin
        per distinct value if the data has at most 1,024 rows.
    $storage_options
    $csv_options
    $version
    n_jobs : int, default=None
        The number of threads that read the data when there is no cluster. The default is one per core, or
        Dask's ``num_workers`` setting.

    Attributes
    ----------
    n_rows : int
        The number of training rows.
    n_unlabelled : int
        The number of rows that were dropped because their target is null.
    feature_names : list of str
        The names of the features, in order.
    max_bins : int or None
        The `max_bins` argument.

    Raises
    ------
    ValueError
        If a named column does not exist, no rows or features remain, or a target, weight or offset value is
        invalid.
    TypeError
        If a column has an unsupported type, or incompatible types in different files.

    Examples
    --------
    >>> import pandas as pd
    >>> from dasktree import Dataset, DecisionTreeClassifier
    >>> frame = pd.DataFrame({"hour": range(24), "delay": range(0, 48, 2)})
    >>> with Dataset(frame, target="delay > 15") as data:
    ...     model = DecisionTreeClassifier(max_depth=1).fit(data)
    ...     data
    <Dataset: 24 rows, 1 features, target 'delay > 15'>
    """

    def __init__(
        self,
        data: Any,
        target: Any = None,
        *,
        columns: ColumnNames = None,
        drop: ColumnNames = None,
        categorical: ColumnNames = None,
        weight: Any = None,
        offset: str | None = None,
        filters: Filters = None,
        time_parts: ColumnNames | bool = False,
        max_bins: int | None = None,
        storage_options: StorageOptions = None,
        csv_options: Mapping[str, Any] | None = None,
        version: int | None = None,
        n_jobs: int | None = None,
    ) -> None:
        options = DatasetOptions(
            columns=columns,
            drop=drop,
            categorical=categorical,
            weight=weight,
            offset=offset,
            filters=filters,
            time_parts=time_parts,
            max_bins=max_bins,
            storage_options=storage_options,
            csv_options=csv_options,
            version=version,
            n_jobs=n_jobs,
        )
        self._data = load_binned_data(data, target, options)

    @property
    def n_rows(self) -> int:
        """The number of training rows, after filters and without rows of null target or zero weight."""
        return self._data.n_rows

    @property
    def n_unlabelled(self) -> int:
        """The number of rows that were dropped for a null target. A view reports that of its dataset."""
        return self._data.n_unlabelled

    @property
    def feature_names(self) -> list[str]:
        """The names of the features in order, including time parts such as "opened.hour"."""
        return self._data.feature_names

    @property
    def max_bins(self) -> int | None:
        """The `max_bins` argument with which the data was binned."""
        return self._data.max_bins

    def where(self, condition: str) -> Self:
        """Select the rows that satisfy an SQL condition, without binning again.

        Parameters
        ----------
        condition : str
            An SQL condition on any columns of the source, including columns that are not features. The
            source is read again unless the bins determine the exact values of those columns.

        Returns
        -------
        Dataset
            A view that shares this dataset's bins.

        Raises
        ------
        ValueError
            If the condition is invalid, or no row satisfies it.

        Examples
        --------
        >>> from dasktree import Dataset
        >>> data = Dataset({"month": range(1, 13), "sales": range(12)}, target="sales")
        >>> data.where("month <= 8").n_rows
        8
        """
        rows = filter_rows(self._data.binned_source, self._data.rows, condition)
        return self._select_rows(rows, f"satisfies {condition!r}")

    def select(self, columns: ColumnNames) -> Self:
        """Select features, without binning again.

        Parameters
        ----------
        columns : str or list of str
            The features to keep, in the order that the view will have. A timestamp includes its time parts.

        Returns
        -------
        Dataset
            A view that shares this dataset's bins.

        Raises
        ------
        ValueError
            If `columns` is empty, or names a column that is not a feature.

        Examples
        --------
        >>> from dasktree import Dataset
        >>> data = Dataset({"a": [1, 2], "b": [3, 4], "c": [5, 6], "y": [0, 1]}, target="y")
        >>> data.select(["c", "a"]).feature_names
        ['c', 'a']
        """
        return _wrap(type(self), self._data.select_features(columns))

    def drop(self, columns: ColumnNames) -> Self:
        """Exclude features, without binning again.

        Parameters
        ----------
        columns : str or list of str
            The features to exclude. A timestamp includes its time parts.

        Returns
        -------
        Dataset
            A view that shares this dataset's bins.

        Raises
        ------
        ValueError
            If `columns` names a column that is not a feature, or names every feature.

        Examples
        --------
        >>> from dasktree import Dataset
        >>> data = Dataset({"a": [1, 2], "b": [3, 4], "c": [5, 6], "y": [0, 1]}, target="y")
        >>> data.drop("b").feature_names
        ['a', 'c']
        """
        return _wrap(type(self), self._data.drop_features(columns))

    def split(
        self,
        test_size: float = 0.2,
        *,
        stratify: bool = False,
        group: str | None = None,
        time: str | None = None,
        random_state: Any = 0,
    ) -> tuple[Self, Self]:
        """Split the rows into a training view and a test view, without binning again.

        By default the test rows are drawn at random. Pass at most one of `stratify`, `group` and `time`.

        Parameters
        ----------
        test_size : float or int, default=0.2
            The fraction of the rows (float) or the number of rows (int) in the test view. With `group` or
            `time` it is approximate, because rows with equal values are not separated.
        stratify : bool, default=False
            Whether to preserve the class proportions in both views.
        group : str, default=None
            A column name or an SQL expression. Rows with equal values go to the same view.
        time : str, default=None
            A column name or an SQL expression. The rows with the latest values form the test view.
        random_state : int, RandomState or None, default=0
            The seed of the random assignment of rows or groups.

        Returns
        -------
        train, test : Dataset
            Views that share this dataset's bins.

        Raises
        ------
        ValueError
            If `test_size` is out of range, a view would be empty, or `time` has null values.

        Examples
        --------
        >>> from dasktree import Dataset
        >>> data = Dataset({"day": range(100), "sales": range(100)}, target="sales")
        >>> train, test = data.split(0.25, time="day")
        >>> train.n_rows, test.n_rows
        (75, 25)
        """
        test_fraction = test_size / self.n_rows if isinstance(test_size, Integral) else test_size
        if not (isinstance(test_fraction, Real) and 0 < test_fraction < 1):
            raise ValueError(
                "test_size must be a fraction between 0 and 1, or a row count from 1 to "
                f"{self.n_rows - 1:,}; got {test_size!r}."
            )
        train_rows, test_rows = split_rows(
            self._data.binned_source,
            self._data.rows,
            [1 - test_fraction],
            stratify=stratify,
            group=group,
            time=time,
            random_state=random_state,
        )
        return self._select_train_and_test(train_rows, test_rows)

    def folds(
        self,
        n_splits: int = 5,
        *,
        stratify: bool = False,
        group: str | None = None,
        time: str | None = None,
        random_state: Any = 0,
    ) -> list[tuple[Self, Self]]:
        """Split the rows into training and test views for k-fold cross-validation, without binning again.

        By default the rows are assigned to folds at random. Pass at most one of `stratify`, `group` and
        `time`.

        Parameters
        ----------
        n_splits : int, default=5
            The number of folds, from 2 to 1,000.
        stratify : bool, default=False
            Whether to preserve the class proportions in every fold.
        group : str, default=None
            A column name or an SQL expression. Rows with equal values go to the same fold.
        time : str, default=None
            A column name or an SQL expression. The rows are divided into `n_splits + 1` consecutive periods.
            Each fold tests on one period and trains on all earlier ones.
        random_state : int, RandomState or None, default=0
            The seed of the random assignment of rows or groups.

        Returns
        -------
        list of (Dataset, Dataset)
            The training view and the test view of each fold. They share this dataset's bins.

        Raises
        ------
        ValueError
            If `n_splits` is out of range, a view would be empty, or `time` has null values.

        Examples
        --------
        >>> from dasktree import Dataset
        >>> data = Dataset({"day": range(100), "sales": range(100)}, target="sales")
        >>> [(train.n_rows, test.n_rows) for train, test in data.folds(3, time="day")]
        [(25, 25), (50, 25), (75, 25)]
        """
        max_splits = min(self.n_rows, _MAX_FOLDS)
        if not (isinstance(n_splits, Integral) and 2 <= n_splits <= max_splits):
            raise ValueError(f"The number of folds must be from 2 to {max_splits}; got {n_splits!r}.")
        n_parts = n_splits if time is None else n_splits + 1
        parts = split_rows(
            self._data.binned_source,
            self._data.rows,
            [index / n_parts for index in range(1, n_parts)],
            stratify=stratify,
            group=group,
            time=time,
            random_state=random_state,
        )
        folds = []
        for index in range(n_parts - n_splits, n_parts):
            train_parts = parts[:index] + (parts[index + 1 :] if time is None else [])
            folds.append(self._select_train_and_test(reduce(operator.or_, train_parts), parts[index]))
        return folds

    def summary(self) -> pd.DataFrame:
        """Summarize each feature from its bins, without reading the source.

        Returns
        -------
        pandas.DataFrame
            One row per feature, with the columns `type`, `nulls` (the number of missing values), `levels`
            (the number of categories), `bins` (the number of non-empty bins) and `values` (the range, or the
            most frequent categories).

        Examples
        --------
        >>> from dasktree import Dataset
        >>> data = Dataset({"age": [30, 41, None], "y": [0, 1, 1]}, target="y")
        >>> data.summary().loc["age", "values"]
        '30 to 41'
        """
        return self._data.summarize_features().to_frame()

    def describe(self) -> PlainText:
        """Describe the dataset in text: its row count, its size, its target and the table of `summary`.

        Returns
        -------
        str
            The description, which `print(dataset)` also shows.

        Examples
        --------
        >>> from dasktree import Dataset
        >>> data = Dataset({"age": [30, 41, 52], "height": [170, 165, 180], "y": [0, 1, 1]}, target="y")
        >>> data.describe().startswith("3 rows and 2 features")
        True
        """
        return PlainText(self._data.summarize_features().to_text())

    def close(self) -> None:
        """Free the bins, in memory and on disk. The dataset and its views can then no longer be fitted on.

        Closing a view affects only that view. Closing twice has no effect.

        Examples
        --------
        >>> from dasktree import Dataset
        >>> data = Dataset({"x": [1, 2], "y": [0, 1]}, target="y")
        >>> data.close()
        """
        self._data.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        details = [f"{self.n_rows:,} rows", f"{len(self._data.features):,} features"]
        if target_name := self._data.base_metadata.target.name:
            details.append(f"target {target_name!r}")
        if self.n_unlabelled:
            details.append(f"{self.n_unlabelled:,} rows with a null target left out")
        title = "Dataset view" if self._data.is_view else "Dataset"
        return f"<{title}: {', '.join(details)}>"

    def __str__(self) -> str:
        return repr(self) if self._data.is_closed else str(self.describe())

    def _repr_html_(self) -> str | None:
        return None if self._data.is_closed else self._data.summarize_features().to_html()

    def _select_train_and_test(self, train_rows: RowSet, test_rows: RowSet) -> tuple[Self, Self]:
        train = self._select_rows(train_rows, "was assigned to the training view")
        return train, self._select_rows(test_rows, "was assigned to the test view")

    def _select_rows(self, rows: RowSet, criterion: str) -> Self:
        """Return a view of `rows`. `criterion` completes the error message if there are none."""
        if not rows.n_rows:
            raise ValueError(f"The view would have no rows: none of the {self.n_rows:,} rows {criterion}.")
        return _wrap(type(self), self._data.select_rows(rows))


def get_binned_data(dataset: Dataset) -> BinnedData:
    """Return the internal object that `dataset` wraps."""
    return dataset._data


def wrap_binned_data(data: BinnedData) -> Dataset:
    """Return a `Dataset` for data that is already binned. Closing it closes `data`."""
    return _wrap(Dataset, data)


def _wrap[DatasetType: Dataset](dataset_type: type[DatasetType], data: BinnedData) -> DatasetType:
    dataset = dataset_type.__new__(dataset_type)  # The constructor would read the data.
    dataset._data = data
    return dataset
