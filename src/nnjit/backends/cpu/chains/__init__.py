"""Products and windows: which stages compute them, and how those are chained, tiled and shared out."""
