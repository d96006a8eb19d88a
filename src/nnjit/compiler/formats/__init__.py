"""Model files in, graphs out. A format's quirks end here."""
