"""Running steps: their table, the native code that walks it, and the worker threads that help it."""
