"""What is installed, from metadata and files alone. Nothing here imports a package that it reports on."""
