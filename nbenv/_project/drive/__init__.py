"""Google Drive on Colab."""
