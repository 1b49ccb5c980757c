"""The HTML report of a fitted model, for `to_html` and for display in notebooks.

The Python modules prepare plain data, and the Jinja2 templates in `templates/` turn it into HTML and SVG.
"""
