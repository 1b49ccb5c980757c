"""Node statistics that several classic learners share: moments, tests, regressions and discriminants.

A classic learner is a function from a `NodeBatch` to `Splits`. The batch holds some nodes with their
histograms, and runs further passes over their rows when a histogram is not enough. Everything is vectorized
over the nodes of a batch, so the first axis of most arrays is the node.

- Data access: `node_batch`, `bin_statistics`, `row_chunks`, `row_aggregation`, `fractional_rows`.
- Sufficient statistics: `moments`, `power_sums`, `cross_products`, `contingency`.
- Inference: `significance`, `design_effects`, `variable_selection`, `bias_correction`, `least_squares`,
  `discriminant`.
- Splits: `function_splitter`, `split_builders`, `split_variable`, `oblique_splits`, `surrogates`.
- Numerical utilities: `array_ops`, `linear_algebra`, `truncated_sums`.

An *ordered* feature is any feature that is not categorical (nominal). A row's *label* is its class, a value
that a `RowLabeler` assigns to it, or 0 in regression. Passes accumulate fixed-point integers, so no result
depends on the order or the partitioning of the rows.

An *entry* is one non-empty bin of a (node, feature) *pair*. A *global bin* is an index into the concatenated
bins of all features.
"""
