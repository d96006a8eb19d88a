"""Where a model's bytes come from, besides a plain file. Nothing here parses a model."""
