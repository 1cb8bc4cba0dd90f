"""What only a call outside any transformation has: compiled chunks, time, files and Ctrl-C."""
