"""From a model to an image. Imported only when the cache cannot serve a load."""
