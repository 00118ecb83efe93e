#!/bin/bash
# One rank for each NPU, without Ray: sbatch slurm.sh recipe.yaml run.name=NAME run.storage=/shared/runs
# Submit it from a shell that has raynpu on its path. Set the NPU resource's name and the cores to your site's.
#SBATCH --job-name=raynpu
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=npu:8
# Without these, Slurm gives each rank one core and the site's default memory. 0 is all of a node's.
#SBATCH --cpus-per-task=20
#SBATCH --mem=0
#SBATCH --time=24:00:00
# The ranks get five minutes' notice to save. Submitting the same name again resumes.
#SBATCH --signal=TERM@300
#SBATCH --requeue
source "${CANN_SET_ENV:-/usr/local/Ascend/cann/set_env.sh}"
# Some releases of Slurm do not pass --cpus-per-task on to srun.
export SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-1}"
srun raynpu train "$@" cluster.launcher=local cluster.device=npu
