#!/usr/bin/env bash
# PPO with config/mmlu.toml. launch.sh explains the arguments.
exec "$(dirname "$0")/launch.sh" mmlu "$@"
