"""Multivariate adaptive regression splines (Friedman 1991), with the defaults of R's earth package.

The model is a linear combination of *terms*, each a product of *factors*. A factor is a right hinge
max(0, x - knot), a left hinge max(0, knot - x), or an indicator of a category or of a missing value.
"""
