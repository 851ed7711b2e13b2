# For a workload with AMD GPUs. From this folder:
#   RENDER_GID=$(stat -c %g /dev/kfd) docker compose -f compose.yaml -f compose.amd.yaml up --detach
# hrrd itself needs no device: it reads sysfs, and tells the workload's GPU by the memory in its fdinfo.
services:
  workload:
    devices: [/dev/kfd, /dev/dri]
    group_add: ["${RENDER_GID:?set it to the group of /dev/kfd}"]
