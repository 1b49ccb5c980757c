"""Gradient boosting.

A model's *raw prediction* is the baseline plus the sum of its trees' outputs, before the link function. Each
round fits its trees to the *negative gradients* of the loss with respect to the raw predictions.
The engine accumulates those as the statistic `SUM`, and the hessians as the statistic `WEIGHT`.
"""
