# The layer that both images share. tfrig builds it from a context that holds requirements.txt
# (one of locks/image-*.txt) and wheels/, downloaded on the host, so the build needs no network.
ARG BASE_IMAGE=python:3.11.14-slim-bookworm

# A stage of its own keeps the wheels out of the image.
FROM ${BASE_IMAGE} AS wheels
COPY requirements.txt wheels /wheels/
# The headers serve only to compile custom ops. Byte-code is compiled here, on every core,
# because containers cannot write it later.
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --quiet --disable-pip-version-check --no-cache-dir --no-compile \
        --no-index --find-links /wheels --no-deps --require-hashes -r /wheels/requirements.txt \
    && rm -r /opt/venv/lib/python3*/site-packages/tensorflow/include \
    && /opt/venv/bin/python -m compileall -q -j 0 /opt/venv/lib

FROM ${BASE_IMAGE}
COPY --from=wheels /opt/venv /opt/venv
# The official image ships its standard library without byte-code. The CUDA libraries, if any,
# go on the loader's path, since TensorFlow opens them by name.
RUN python3 -c "import compileall, sysconfig; compileall.compile_dir(sysconfig.get_path('stdlib'), quiet=2, workers=0)" \
    && find /opt/venv/lib -type d -path '*/site-packages/nvidia/*/lib' >/etc/ld.so.conf.d/tfrig.conf \
    && ldconfig
# HOME and USER stand in for the passwd entry that the caller's uid does not have.
ENV PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    PYTHONPATH=/opt/tfrig \
    PYTHONUNBUFFERED=1 \
    HOME=/tmp \
    USER=tfrig
WORKDIR /tmp
USER 65532:65532
