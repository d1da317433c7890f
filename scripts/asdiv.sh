#!/usr/bin/env bash
# PPO with config/asdiv.toml. launch.sh explains the arguments.
exec "$(dirname "$0")/launch.sh" asdiv "$@"
