# The tfrig cluster: parameter servers (ps), workers and a trainer. `make up` builds the images, pins each worker
# to its own CPUs, and writes the variables used here to .env, so plain `docker compose` sees the same cluster.

# A TensorFlow server runs code for anyone who can connect to it. So the containers publish no port, have no
# internet access, and run without root or capabilities. See docs/reference/security.md.
x-confined: &confined
  user: "${TFRIG_USER:-65532:65532}"
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  shm_size: 2gb # Docker's 64 MiB is too little for a data loader. This is a limit, not a reservation.
  # Docker still resolves the nodes' names. Any other lookup fails at once instead of timing out.
  dns: 127.0.0.1
  dns_search: .
  labels:
    tfrig.owner: "${TFRIG_OWNER:-}"

# Nodes get the cluster spec at the start of each run, so resizing the cluster recreates no container.
x-node: &node
  image: "${TFRIG_NODE_IMAGE:-tfrig-node:latest}"
  build:
    context: ..
    dockerfile: ps/Dockerfile
  healthcheck:
    test: [CMD, python, -I, -S, /opt/tfrig/ps/tfrig_ps/healthcheck.py]
    interval: 5s
    timeout: 200s # the first check waits until the node has imported TensorFlow
    retries: 2

services:
  ps:
    <<: [*confined, *node]
    scale: 1
    cpuset: "${TFRIG_CPUS:-}"

  worker:
    <<: [*confined, *node]
    scale: 2 # the number of workers: edit it, then `make up` or `make train`
    cpuset: "${TFRIG_CPUS:-}"

  # The client that drives training, and the chief of your own scripts. It keeps TensorFlow imported between runs.
  trainer:
    <<: *confined
    image: "${TFRIG_TRAINER_IMAGE:-tfrig-trainer:latest}"
    build:
      context: ..
      dockerfile: trainer/Dockerfile
    cpuset: "${TFRIG_TRAINER_CPUS:-}"
    healthcheck:
      disable: true # not needed: each run holds a connection to it and notices if it stops

networks:
  default:
    internal: true
    driver_opts:
      # Give the host no address in this network. Otherwise any of its users could run code on the nodes.
      com.docker.network.bridge.inhibit_ipv4: "true"
