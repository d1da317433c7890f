#!/usr/bin/env bash
# A run that outlasts pre-emption and the time limit. Submit it where Rota is installed, with the flags of `rota train`:
#
#   sbatch --gpus-per-node 2 scripts/slurm.sbatch --actor_ckpt_dir ACTOR --train_file FILE --task gsm8k --log_dir RUN
#
# SLURM requeues a pre-empted job by itself. Two minutes before the time limit it sends USR1, and this script stops
# the run and requeues the job. Either way the same command runs again, and resumes.
#SBATCH --job-name=rota
#SBATCH --nodes=1
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -u

torchrun --nproc_per_node "${SLURM_GPUS_ON_NODE:-1}" --master_addr 127.0.0.1 \
    --master_port "${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" -m rota train "$@" &
run=$!
out_of_time=false
trap 'out_of_time=true; kill -TERM $run' USR1
trap 'kill -TERM $run' TERM

# A signal ends `wait` early, while the run is still stopping.
while true; do
    wait $run
    status=$?
    kill -0 $run 2>/dev/null || break
done
if $out_of_time; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
