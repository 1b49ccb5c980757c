"""Pruning of grown trees, independent of the method that grew them.

A node's *risk* is the total loss of its rows if the node were a leaf: the misclassification cost, or the
squared or absolute error. A pruning rule returns a *split mask*, a boolean array that is true for the nodes
that keep their split.
"""
