"""The run record: what each cell cost, how a run ended, and what changed between runs."""
