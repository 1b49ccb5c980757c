"""The public estimators, which follow scikit-learn's conventions.

An estimator validates its parameters, builds a learner from them, and runs it in this process or on a
cluster. Each one inherits from `base.Estimator`; those with a target also from `supervised.Supervised`, from
one base class for their family, and from `Classifier` or `Regressor`.

`parameters.define_parameters` turns an estimator's fields into its constructor. A ``$name`` line in a
docstring is a placeholder for shared text, which is in `docstrings` or in the class's `_docstring_text`.
"""
