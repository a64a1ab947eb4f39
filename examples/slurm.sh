#!/bin/bash
# sbatch --job-name=NAME examples/slurm.sh run.yaml
# The run goes in runs/NAME. It outlives time limits and preemption, and so does submitting it again.
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

# In the background, because bash runs no trap while it waits for a foreground command.
seedsched train "$@" --out "runs/$SLURM_JOB_NAME" --resume --set checkpoint_minutes=15 &
trainer=$!
trap 'out_of_time=1; kill -TERM $trainer' USR1
trap 'kill -TERM $trainer' TERM
while wait $trainer; status=$?; kill -0 $trainer 2>/dev/null; do :; done

# --requeue covers preemption and failed nodes. At its time limit, a job must requeue itself.
if [[ $out_of_time && $status != 0 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
