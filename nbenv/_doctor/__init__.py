"""Finds what is wrong with the machine, and words the fix."""
