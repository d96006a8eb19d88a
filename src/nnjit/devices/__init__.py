"""The drivers, memory and launches of GPUs."""
