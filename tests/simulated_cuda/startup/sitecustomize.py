"""With this folder on PYTHONPATH, each new Python process gets the GPUs that SIMULATED_GPUS asks for."""

from tests.simulated_cuda import install_if_asked

install_if_asked()
