"""What a network shows of itself and of its runs."""
