"""Conversion of fitted models to SQL, ONNX and Treelite.

An exported model reproduces `predict` up to floating-point rounding. If a format cannot, the export raises
ValueError instead of approximating.
"""
