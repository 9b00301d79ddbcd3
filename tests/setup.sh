# shellcheck shell=bash
# Installs and starts what the tests and benchmarks need, all outside the checkout.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${TOLLHOUSE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tollhouse}
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target}
export TOLLHOUSE_TEST_TOOLS=$cache/tools
mkdir -p "$TOLLHOUSE_TEST_TOOLS"

# A copy of the agent-sandbox CRDs in a folder beside the checkout saves downloading them.
for crds in "$root"/../*/data/agent-sandbox-crds; do
  [ ! -d "$crds" ] || export TOLLHOUSE_TEST_CRDS=${TOLLHOUSE_TEST_CRDS:-$crds}
done

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

install_debian() {
  local missing=() package
  for package in "$@"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} != 0 ] || return 0
  as_root apt-get update -q
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends "${missing[@]}"
}

install_conda() {
  local conda
  conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "Some test tools come from conda-forge. Install micromamba, mamba or conda first." >&2
    return 1
  }
  "$conda" create -qy -p "$2" --override-channels -c conda-forge --file "$1"
}

# A set is a folder with any of apt.txt, conda.txt, requirements.txt, package.json and install.sh.
# It is installed again only when one of them changes.
install_set() (
  from=$1
  to=$TOLLHOUSE_TEST_TOOLS/$(basename "$from")
  exec 9>"$to.lock"
  flock 9
  if [ -f "$from/apt.txt" ]; then
    mapfile -t packages <"$from/apt.txt"
    install_debian "${packages[@]}"
  fi
  stamp=$(cd "$from" && sha256sum -- *)
  [ "$stamp" != "$(cat "$to/stamp" 2>/dev/null)" ] || return 0
  echo "Installing $(basename "$from")" >&2
  rm -rf "$to"
  mkdir -p "$to"
  cd "$to" || return
  local PATH=$TOLLHOUSE_TEST_TOOLS/base/conda/bin:$PATH
  [ ! -f "$from/conda.txt" ] || install_conda "$from/conda.txt" "$to/conda"
  if [ -f "$from/requirements.txt" ]; then
    python3 -m venv venv
    venv/bin/pip install -q --no-compile -r "$from/requirements.txt"
  fi
  if [ -f "$from/package.json" ]; then
    cp "$from/package.json" .
    npm install --no-audit --no-fund --ignore-scripts --loglevel=error
  fi
  [ ! -f "$from/install.sh" ] || bash -eu "$from/install.sh"
  echo "$stamp" >stamp
)

# base comes first, since it has the Python and Node that install the rest.
install_sets() {
  local folder
  for folder in "$root/tests/tools/base" "$@"; do install_set "$folder"; done
}

# PostgreSQL refuses to run as root.
as_postgres() {
  if [ "$(id -u)" = 0 ]; then (cd / && runuser -u postgres -- "$@"); else "$@"; fi
}

# Starts a throwaway server on loopback with the given settings, and sets postgres_url.
start_postgres() {
  local port
  postgres_bin=$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1)
  postgres_data=$(as_postgres mktemp -d /tmp/tollhouse-postgres-XXXXXX)
  # Below the ports that the kernel gives out, so that no test takes it while initdb runs.
  for port in $(shuf -i 10000-29999 -n 20); do
    python3 -c "import socket; socket.socket().bind(('127.0.0.1', $port))" 2>/dev/null && break
  done
  trap stop_postgres EXIT
  as_postgres "$postgres_bin/initdb" -D "$postgres_data" -U tollhouse -A trust -E UTF8 --no-sync >/dev/null
  as_postgres "$postgres_bin/pg_ctl" -D "$postgres_data" -l "$postgres_data/log" -s -w start \
    -o "-h 127.0.0.1 -p $port -k '' -c max_connections=300 $*"
  # shellcheck disable=SC2034 # for the caller
  postgres_url=postgres://tollhouse@127.0.0.1:$port/postgres
}

stop_postgres() {
  as_postgres "$postgres_bin/pg_ctl" -D "$postgres_data" -s -m immediate stop || true
  rm -rf "$postgres_data"
}
