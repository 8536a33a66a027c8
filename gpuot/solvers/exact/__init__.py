"""Transport with no regularisation. Its loops are sequential, and run on the host."""
