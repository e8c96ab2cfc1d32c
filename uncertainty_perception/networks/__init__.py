"""PyTorch modules and their weights."""
