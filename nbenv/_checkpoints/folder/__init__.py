"""A folder of checkpoints on disk: their manifests, their rotation, and the runs that they belong to."""
