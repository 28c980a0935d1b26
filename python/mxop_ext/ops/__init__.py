"""The functions, one for each operator, and what the blocks compute with MXNet's own."""
