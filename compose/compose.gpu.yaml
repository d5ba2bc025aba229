# Added by `make up GPUS=...`. Every worker reserves the whole pool, because Compose gives all replicas
# the same devices. Each worker's agent then shows its TensorFlow one of them.
# tfrig gives Compose a copy of this file, with an item in device_ids for each GPU in place of the variable.
services:
  worker:
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${TFRIG_GPU_IDS:?run make up with GPUS= first}"]
              capabilities: [gpu]
