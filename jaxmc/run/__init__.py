"""Running a kernel: starts, warm-up, draws, checks, results and storage."""
