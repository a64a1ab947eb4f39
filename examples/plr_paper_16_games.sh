#!/bin/sh
# The PLR paper's full experiment: 16 games, uniform against PLR, 10 seeds of 25M steps each.
# This project has NOT run it. It wants a GPU cluster: add --ray-address and
# --set train.config.num_gpus_per_learner=1, which are passed on. Run it again to resume.
set -eu
for game in bigfish bossfight caveflyer chaser climber coinrun dodgeball fruitbot \
    heist jumper leaper maze miner ninja plunder starpilot; do
    seedsched compare "$(dirname "$0")/plr_paper.yaml" --set "levels.0.env_name=$game" \
        --strategies uniform,plr --seeds 10 --out "runs/plr_paper/$game" "$@"
done
