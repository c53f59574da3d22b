"""What every other package uses: errors, threads, the log, words and redaction."""
