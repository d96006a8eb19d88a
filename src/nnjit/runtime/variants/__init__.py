"""A network's plans: which one serves a request, and how each is built, cached and linked."""
