"""GUIDE: generalized, unbiased interaction detection and estimation (Loh 2002, 2009).

`classification` holds the classification learner, which uses `interaction_splits`, `bivariate_splits` and
`nonparametric_leaves`. `regression` holds the regression learner, which uses `node_models` and
`threshold_search`.
"""
