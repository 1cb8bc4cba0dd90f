"""What a run consists of between two steps."""
