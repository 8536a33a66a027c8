"""Transport as a flow of mass through a grid or a graph."""
