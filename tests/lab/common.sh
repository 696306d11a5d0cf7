# shellcheck shell=bash
# Shared by the lab's scripts.

# Where install-tools puts the programs that a node runs.
export LAB_TOOLS=${LAB_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/gpu-node-agent/tools}

fail() { echo "${0##*/}: $*" >&2 && exit 1; }

need_root() { ((EUID == 0)) || fail "needs root"; }

# The Debian mirror that this machine is set up to use.
debian_mirror() {
  # shellcheck disable=SC2016 # apt expands it
  apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p | grep . ||
    fail "apt knows no Debian mirror: the lab needs Debian, after apt-get update"
}
