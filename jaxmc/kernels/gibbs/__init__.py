"""Sweeps over blocks, with exact and discrete updates and the checks on them."""
