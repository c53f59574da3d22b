"""The processors, memory and meters, with one file for each vendor."""
