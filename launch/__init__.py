"""`spmd-launch`: hostfiles, checks on the hosts, the mpirun line, and restarts."""
