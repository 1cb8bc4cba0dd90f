"""One fit for each of many data sets.

`fits` splits the data. `tiles` compiles a whole run for a few fits at once, with the same stages,
tuners and checks as `sample`. `policy` says which fits get a further attempt, and `driver` works
through them in blocks, which `folder` saves and `result` collects.
"""
