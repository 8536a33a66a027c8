"""The public functions: check and convert input once, choose a method, wrap the result."""
