#!/usr/bin/env bash
# PPO with config/gsm8k.toml. launch.sh explains the arguments.
exec "$(dirname "$0")/launch.sh" gsm8k "$@"
