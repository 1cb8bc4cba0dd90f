"""Benchmarks of jaxmc against its peers. Run `python -m benchmarks --help`."""
