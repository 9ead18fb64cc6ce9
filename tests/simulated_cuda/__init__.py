"""A strict "cuda" device for a machine without a GPU.

It uses torch's private interfaces, and follows the version in CI.

Its tensors report `cuda:0` and hold real values on the CPU, so every `is_cuda` branch and CUDA's own autocast run.
Mixing devices raises. So does a race between streams, and waiting for the device under
`torch.cuda.set_sync_debug_mode("error")`.
It does not simulate time, NCCL or `torch.compile`.

Import `simulated_cuda.install` before torch, or run `PYTHONPATH=tests pytest -p simulated_cuda.install`.
"""
