#!/usr/bin/env bash
# PPO with config/csqa.toml. launch.sh explains the arguments.
exec "$(dirname "$0")/launch.sh" csqa "$@"
