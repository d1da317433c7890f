#!/usr/bin/env bash
# Install Rota and run the demo. Flags go to `rota demo`.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
use_rota
exec rota demo "$@"
