"""Translates a model's splits and conditions to SQL, for the SQL exporter and for rule listings.

The generated SQL must send each row to the same leaf as `predict`, including rows with NULL, NaN, unseen
categories, or values that equal a threshold.
"""
