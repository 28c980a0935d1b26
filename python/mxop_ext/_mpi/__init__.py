"""How MPI ranks talk to each other. It knows nothing of heads, and imports mpi4py only on use."""
