"""How Sphinx builds the manual's site, for `make docs`."""

project = "torchtpuemb"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = project
html_show_copyright = False

myst_heading_anchors = 3  # so that the links to sections work as they do in the Markdown files
default_role = "literal"  # docstrings put code between single backticks

autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False  # or torch's text would fill the page
suppress_warnings = ["misc.highlighting_failure"]  # Pygments does not know `textproto`


def keep_formulas(app, kind, name, documented, options, lines):
    """Mark a docstring's indented paragraphs as code, or their lines would be run together."""
    for number in reversed(range(2, len(lines))):
        if lines[number].startswith("    ") and not lines[number - 1] and lines[number - 2][:1].strip():
            lines[number:number] = ["::", ""]


def setup(app):
    app.connect("autodoc-process-docstring", keep_formulas, priority=0)
