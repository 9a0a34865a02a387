#!/usr/bin/env bash
#SBATCH --job-name=stationkeep
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
#
# Submit it from the checkout: sbatch examples/slurm_job.sh --model-dir /shared/runs/long
# It requeues itself when the run pauses or stalls. No real scheduler has run it: its test sends the signals.

"${PYTHON:-python}" examples/long_run.py "$@" &
training=$!

# "B:" sends the notice to this shell alone. A cancelled job gets SIGTERM in every process, and is not requeued.
trap 'kill -USR1 "$training"' USR1
trap 'kill -TERM "$training"' TERM

# A trap ends `wait` early, while the run is still saving.
while kill -0 "$training" 2>/dev/null; do wait "$training"; done
wait "$training"
code=$?

# 138 is a death by the notice itself, before the run had begun to listen for it.
if [ "$code" = 75 ] || [ "$code" = 138 ]; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
