"""Model inspection: text, rules, data frames, diagrams, the HTML report, SHAP values and metrics.

All output uses the column names and values of the training data, never bin indices or sort keys.
"""
