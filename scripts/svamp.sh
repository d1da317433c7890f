#!/usr/bin/env bash
# PPO with config/svamp.toml. launch.sh explains the arguments.
exec "$(dirname "$0")/launch.sh" svamp "$@"
