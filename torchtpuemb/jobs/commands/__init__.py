"""The commands, each a module with `add_arguments(parser)`, `execute(arguments)` and its help as docstring.

They import Lightning and pyarrow only inside `execute`, so that `--help` is quick. `options` holds the
arguments that several take, and `click_log` the demo's data.
"""
