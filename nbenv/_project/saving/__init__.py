"""Replaces a file or a folder so that it is always either the old one or the new one."""
