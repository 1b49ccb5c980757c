# The compose file's S3 server. MinIO has withdrawn its images from Docker Hub, so this installs conda-forge's build.
FROM mambaorg/micromamba:2
RUN micromamba install --yes --name base --override-channels --channel conda-forge \
    minio-server=2025.01.20.14.49.07 curl \
    && micromamba clean --all --yes
USER root
RUN install --directory --owner "$MAMBA_USER" /data
USER $MAMBA_USER
# Health checks bypass the entry point, which activates the environment.
ENV PATH=/opt/conda/bin:$PATH
