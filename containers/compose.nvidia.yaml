# For a workload with NVIDIA GPUs. It needs the NVIDIA Container Toolkit, and Compose 2.30. From this folder:
#   docker compose -f compose.yaml -f compose.nvidia.yaml up --detach
services:
  workload:
    gpus: all
  hrrd:
    # Only a container that is given GPUs gets NVML. Give it the same ones as the workload.
    gpus: all
