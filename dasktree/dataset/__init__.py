"""The public `Dataset` class, and the steps that turn a user's data into binned training rows.

`inputs` resolves the user's arguments to a source and column roles, `backends` selects where the work runs,
and `loading` combines them into a `BinnedData`, which estimators train on and `Dataset` wraps.
"""
