"""The error for data that changes between two reads."""


class SourceChangedError(ValueError):
    """A source returned different rows than before. The argument is a clause that describes the change."""

    def __str__(self) -> str:
        return (
            f"The data changed while it was being used: {self.args[0]}. Use files that are not modified "
            "during the job, or call persist() on a Dask collection whose rows are not deterministic."
        )
