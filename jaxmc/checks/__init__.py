"""What can be wrong with a run, and how it is found."""
