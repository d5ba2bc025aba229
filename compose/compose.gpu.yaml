# Added by `make up GPUS=...`. Compose gives all replicas the same devices, so every worker reserves all the
# requested GPUs. tfrig then makes only one of them visible to each worker's TensorFlow.
# Compose gets a copy of this file, in which the variable in device_ids is replaced by the GPUs' ids.
services:
  worker:
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${TFRIG_GPU_IDS:?run make up with GPUS= first}"]
              capabilities: [gpu]
