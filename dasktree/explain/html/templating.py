"""The Jinja2 environment of the HTML report.

Column names, categories and labels come from the user's data and must never become markup. Every value that a
template prints is therefore shortened, stripped of unprintable characters and HTML-escaped, unless it is a
`Markup`. Only the report's own stylesheet, script and JSON data are marked as such. A name from the user
could itself be a `Markup`, so a template passes it through the `shorten` filter, which returns a plain `str`.
"""

from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from dasktree.explain.formatting import escape_unprintable, truncate_middle

N_COLORS = 20
"""The number of `dt-color-<index>` classes in report.css."""
_MAX_TEXT_WIDTH = 2_000
_PACKAGE = "dasktree.explain.html"


def shorten_text(value: object, width: int = _MAX_TEXT_WIDTH) -> str:
    """Return `str(value)` truncated to `width` columns, with unprintable characters as escape sequences."""
    text = truncate_middle(str(value), width)
    return text if text.isprintable() else escape_unprintable(text)


def render_template(name: str, /, **context: Any) -> Markup:
    """Render the file `name` of the `templates` directory."""
    return Markup(_get_environment().get_template(name).render(context))


def read_asset(name: str) -> Markup:
    """Return the content of a static file in the `templates` directory, for inclusion without escaping."""
    return Markup(files(_PACKAGE).joinpath("templates", name).read_text("utf-8"))


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(_PACKAGE),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else shorten_text(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.filters["shorten"] = shorten_text
    environment.filters["percent"] = "{:.1%}".format
    environment.filters["thousands"] = "{:,}".format
    environment.globals["N_COLORS"] = N_COLORS
    return environment
