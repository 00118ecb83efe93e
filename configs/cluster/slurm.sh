#!/bin/bash
# One rank for each NPU, without Ray: sbatch slurm.sh recipe.yaml run.name=NAME run.storage=/shared/runs
# Submit it from a shell that has raynpu on its path. The name of the NPU resource is your site's.
#SBATCH --job-name=raynpu
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=npu:8
#SBATCH --time=24:00:00
# The ranks get five minutes' notice to save. Submitting the same name again resumes.
#SBATCH --signal=TERM@300
#SBATCH --requeue
source "${CANN_SET_ENV:-/usr/local/Ascend/cann/set_env.sh}"
srun raynpu train "$@" cluster.launcher=local cluster.device=npu
