"""A line under a traceback, for the errors whose cause there is evidence for."""
