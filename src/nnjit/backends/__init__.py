"""The built-in backends. Each turns a partition into steps, and none imports another."""
