"""A caller's arrays on their way into and out of a model."""
