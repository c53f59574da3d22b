"""A wrapped loop: its position, what it reads, and when it is saved."""
