"""Tests of dasktree.explain: text, rules, frames, diagrams, plots, the HTML report and SHAP values."""
