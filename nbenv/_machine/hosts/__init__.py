"""Where this process runs, and what shows its output."""
