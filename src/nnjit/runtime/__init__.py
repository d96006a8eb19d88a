"""Maps compiled images and runs them. It needs NumPy alone, and reaches the compiler only on a cache miss."""
