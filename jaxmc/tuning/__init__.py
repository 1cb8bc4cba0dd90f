"""Learning from all chains at once. Arrays here have the chain axis last."""
