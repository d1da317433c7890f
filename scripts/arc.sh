#!/usr/bin/env bash
# PPO with config/arc.toml. launch.sh explains the arguments.
exec "$(dirname "$0")/launch.sh" arc "$@"
