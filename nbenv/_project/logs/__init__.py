"""The logs of a project on Drive, which are written to local disk and copied from there."""
