"""Which experts go where: load and placement files, and the planner. It needs NumPy, and not torch."""
