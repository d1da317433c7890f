#!/usr/bin/env bash
# PPO with config/exact.toml. launch.sh explains the arguments.
exec "$(dirname "$0")/launch.sh" exact "$@"
