#!/usr/bin/env bash
#SBATCH --job-name=dasktree
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@120

# Holds the scheduler and the client, and submits the workers as further jobs. From the repository's root:
#   sbatch deploy/slurm/train.sbatch [--jobs N] DATA --target COLUMN --checkpoint FILE --out FILE
set -euo pipefail
export DASK_CONFIG=$PWD/deploy/slurm/dask.yaml

# SLURM signals only this process before the time limit, so Python must replace it.
exec python deploy/slurm/train.py "$@"
