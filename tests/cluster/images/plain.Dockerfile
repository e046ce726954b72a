# A user's own image: PyTorch and DeepSpeed, with no MPI and nothing of dsjob's.
FROM localhost/dsjob-trainer-full:test
USER 0
RUN pip uninstall --yes dsjob mpi4py mpich prometheus-client
