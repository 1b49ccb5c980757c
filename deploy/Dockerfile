# From the repository's root: docker build --file deploy/Dockerfile --tag dasktree .

# Numba reuses machine code only for the processor that it was compiled for, by default the builder's exact
# model. Naming a common one lets other machines use it.
FROM python:3.14-slim AS for-amd64
ENV NUMBA_CPU_NAME=x86-64-v3 NUMBA_CPU_FEATURES=""

FROM python:3.14-slim AS for-arm64
ENV NUMBA_CPU_NAME=generic NUMBA_CPU_FEATURES=""

FROM for-${TARGETARCH}
RUN --mount=type=bind,target=/source pip install --no-cache-dir "/source[delta,iceberg,s3]" bokeh
COPY deploy/image /opt/dasktree
RUN NUMBA_CACHE_DIR=/opt/dasktree/kernels python /opt/dasktree/compile_kernels.py
RUN useradd --uid 10001 --user-group --home-dir /scratch --create-home dasktree

# Nothing is written outside /scratch, so the root file system may be read-only.
ENV HOME=/scratch TMPDIR=/scratch NUMBA_CACHE_DIR=/scratch/kernels PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /scratch
ENTRYPOINT ["sh", "/opt/dasktree/entrypoint.sh"]
CMD ["dasktree", "--help"]
