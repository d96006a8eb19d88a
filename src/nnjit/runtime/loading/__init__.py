"""From a model's files and `load`'s options to its description and its backends."""
