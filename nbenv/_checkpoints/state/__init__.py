"""Writes a run's objects to files and reads them back, with a handler for each kind of object."""
