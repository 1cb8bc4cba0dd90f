"""Where draws go: memory, disk and ArviZ."""
