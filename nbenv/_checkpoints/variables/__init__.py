"""Finds the variables that a loop changes, records them, and puts them back."""
