"""What decides the result of a loop, by which it knows its own earlier run. docs/experiments.md has the rules."""
