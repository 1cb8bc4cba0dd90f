"""What the trace of a log density shows: its additive terms, and the groups among them."""
