"""Running steps: the native step walker, and the worker threads that help it."""
