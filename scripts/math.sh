#!/usr/bin/env bash
# PPO with config/math.toml. launch.sh explains the arguments.
exec "$(dirname "$0")/launch.sh" math "$@"
