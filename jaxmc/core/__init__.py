"""What leans on JAX's internals: pytrees, traces, the chain-last map and the compile cache."""
