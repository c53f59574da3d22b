"""Brings downloads, archives and folders to fast local disk."""
