#!/usr/bin/env bash
# PPO with config/bbh.toml. launch.sh explains the arguments.
exec "$(dirname "$0")/launch.sh" bbh "$@"
