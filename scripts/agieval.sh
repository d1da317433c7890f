#!/usr/bin/env bash
# PPO with config/agieval.toml. launch.sh explains the arguments.
exec "$(dirname "$0")/launch.sh" agieval "$@"
