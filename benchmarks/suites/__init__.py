"""One file per suite. The first line of its docstring heads its output."""
