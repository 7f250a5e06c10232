"""One module for each command: its docstring is the help, with `add_arguments(parser)` and `run(arguments)`.

They import Lightning and pyarrow only inside `run`, so that `--help` is quick. `options` is no command.
"""
