#!/usr/bin/env bash
#SBATCH --job-name=stationkeep
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
#
# Submit it from the checkout: sbatch examples/slurm_job.sh --model-dir /shared/runs/long
# `stationkeep run` restarts the training within the job. When the job's time is up, this script requeues it, up to
# MAX_REQUEUES times.

python=${PYTHON:-python}
"$python" -m stationkeep run -- "$python" examples/long_run.py "$@" &
supervisor=$!

# "B:" sends the notice to this shell alone. A cancelled job gets SIGTERM in every process, and is not requeued.
trap 'kill -USR1 "$supervisor"' USR1
trap 'is_cancelled=yes; kill -TERM "$supervisor"' TERM

# A trap ends `wait` early, while the run is still saving.
while kill -0 "$supervisor" 2>/dev/null; do wait "$supervisor"; done
wait "$supervisor"
code=$?

# 138 is a death by the notice itself, before the supervisor had begun to listen for it.
if [ -n "$is_cancelled" ] || { [ "$code" != 75 ] && [ "$code" != 138 ]; }; then
    exit "$code"
fi
if [ "${SLURM_RESTART_COUNT:-0}" -ge "${MAX_REQUEUES:-20}" ]; then
    echo "The run is not finished, but the job has used up MAX_REQUEUES. Submit it again to go on." >&2
    exit "$code"
fi
# One task of an array has the array's own id as SLURM_JOB_ID, and that would requeue all of them.
if [ -n "$SLURM_ARRAY_JOB_ID" ]; then
    exec scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
fi
exec scontrol requeue "$SLURM_JOB_ID"
