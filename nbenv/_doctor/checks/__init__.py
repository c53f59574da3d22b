"""Pure functions from facts to findings. A new check is a function, and a row of its file's CHECKS."""
