"""A project's folders: where they go, whether they survive, and how files get there safely."""
