# hrrd beside a workload. From this folder:
#   docker compose up --detach
#   docker compose exec hrrd hrrd report
name: hrrd-example

services:
  # Put your own service here.
  workload:
    image: ${WORKLOAD_IMAGE:-docker.io/library/python:3.13-slim}
    command: [python3, -c, "while True: sum(range(10**6))"]
    init: true
    # hrrd may read a process's files only if it has the same user and group, and every capability of that process.
    user: &user "1000:1000"

  hrrd:
    image: ${HRRD_IMAGE:-hrrd}
    build:
      context: ..
      dockerfile: containers/Containerfile
    command: [serve, --listen, "0.0.0.0:9713"]
    user: *user
    # The kernel kills all that is in a pid namespace when its first process ends, so hrrd ends with the workload.
    pid: service:workload
    depends_on:
      workload:
        condition: service_started
        restart: true
    restart: unless-stopped
    cap_drop: [ALL]
    cap_add: [PERFMON]
    read_only: true
    security_opt:
      - no-new-privileges:true
      # Podman needs this profile. Docker's own would do, but allows more.
      - seccomp=seccomp.json
    mem_limit: 1g
    stop_grace_period: 30s
    ports: ["127.0.0.1:9713:9713"]
    volumes: ["archive:/var/lib/hrrd"]

volumes:
  archive:
