"""The backend and memory protocols, placement, edges and arenas."""
