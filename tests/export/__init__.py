"""Tests of dasktree.export, which run exported models in real SQL engines, onnxruntime and Treelite."""
