# What every ps and worker container runs. The context is the repository root.
ARG TENSORFLOW_IMAGE=tfrig-tensorflow:latest
FROM ${TENSORFLOW_IMAGE}
USER root
COPY tfrig/__init__.py /opt/tfrig/tfrig/
COPY tfrig/common /opt/tfrig/tfrig/common
COPY ps/tfrig_ps /opt/tfrig/tfrig_ps
# COPY keeps the modes that the caller's umask gave, and any uid must be able to read these.
RUN chmod -R a+rX,go-w /opt/tfrig && python -m compileall -q /opt/tfrig
USER 65532:65532
CMD ["python", "-m", "tfrig_ps"]
