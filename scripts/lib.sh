# shellcheck shell=bash
# Shared by the scripts that set a Debian or Ubuntu machine up.

as_root() {
  if ((EUID == 0)); then "$@"; else sudo --preserve-env env "PATH=$PATH:/usr/sbin:/sbin" "$@"; fi
}

install_packages() {
  local package missing=()
  for package in "$@"; do
    [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  echo "Installing ${missing[*]}" >&2
  as_root apt-get update -qq >&2
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >&2
}

# What it takes to build mountlet, to run pods on a network, and to make an image with no registry.
install_basics() {
  install_packages build-essential busybox-static containernetworking-plugins iproute2 iptables python3
  # Docker's own packages bring a runc, and conflict with Debian's.
  PATH=$PATH:/usr/sbin command -v runc >/dev/null || install_packages runc
}
