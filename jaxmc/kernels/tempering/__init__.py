"""Parallel tempering, with its reference, jumps between modes and verdict."""
