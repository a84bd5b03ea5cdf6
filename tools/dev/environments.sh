# The conda environments of env/lock/, installed into the user's cache on first use.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/rondo
micromamba_release=${RONDO_MICROMAMBA_RELEASE:-https://github.com/mamba-org/micromamba-releases/releases/download/2.9.0-0}

# Prints the path of micromamba, which is fetched from its makers where the machine has none.
find_micromamba() {
  command -v micromamba && return
  local program=$cache/bin/micromamba url=$micromamba_release/micromamba-linux-64 part sum
  if [[ ! -x $program ]]; then
    say "fetching $url"
    mkdir -p "$cache/bin"
    part=$(mktemp "$program.XXXXXX")
    if ! { curl -fsSL "$url" -o "$part" && sum=$(curl -fsSL "$url.sha256"); }; then
      rm "$part"
      die "could not fetch micromamba; install it, or set RONDO_MICROMAMBA_RELEASE to a mirror"
    fi
    if ! sha256sum --check --status <<<"${sum:0:64}  $part"; then
      rm "$part"
      die "$url does not match its published checksum"
    fi
    chmod 755 "$part"
    mv "$part" "$program"
  fi
  echo "$program"
}

# create_environment NAME FLAG...: all but aarch64 hold programs for this machine.
create_environment() {
  local micromamba options=("${@:2}")
  micromamba=$(find_micromamba)
  [[ $1 != aarch64 ]] || options+=(--platform linux-aarch64)
  "$micromamba" create --yes --root-prefix "$cache/mamba" --override-channels -c conda-forge "${options[@]}"
}

# Prints the prefix of the environment $1. An interrupted installation starts again. What conda-forge
# lacks is pinned in env/pypi/ and env/debian/.
environment() {
  local prefix pins=("$root/env/lock/$1.txt") wheels=$root/env/pypi/$1.txt debs=$root/env/debian/$1.txt
  [[ $(uname -sm) == "Linux x86_64" ]] || die "Rondo builds on Linux x86_64, not on $(uname -sm)"
  [[ ! -e $wheels ]] || pins+=("$wheels")
  [[ ! -e $debs ]] || pins+=("$debs")
  prefix=$cache/$1-$(sed '' "${pins[@]}" | sha256sum | cut -c1-12)
  mkdir -p "$cache"
  (
    flock 9
    if [[ ! -e $prefix/.complete ]]; then
      say "installing the $1 environment into $prefix"
      rm -rf "$prefix"
      create_environment "$1" --quiet --prefix "$prefix" --file "${pins[0]}" >&2
      if [[ $1 == aarch64 ]]; then
        complete_aarch64_environment "$prefix" >&2
      elif [[ -e $wheels ]]; then
        "$prefix/bin/pip" install --quiet --root-user-action=ignore --no-deps --only-binary=:all: \
          --requirement "$wheels" >&2
      fi
      touch "$prefix/.complete"
    fi
  ) 9>"$prefix.lock"
  echo "$prefix"
}

use_environment() {
  local prefix
  prefix=$(environment "$1")
  PATH=$prefix/bin:$PATH
}

# Pins every package of the named environments, or of all, by name, version and build.
command_lock() {
  local names=("$@") name specs pins python
  (($#)) || mapfile -t names < <(basename -s .txt env/*.txt | sed /^cuda$/d && cuda_variants)
  python=$(environment python)/bin/python
  for name in "${names[@]}"; do
    if [[ $name == cuda* ]]; then
      name=$(resolve_variant "$name")
      specs=(--file env/cuda.txt "cuda-version=${name#cuda}" "libcudnn==$(matrix "variant.$name.cudnn")")
    else
      [[ -f env/$name.txt ]] || die "there is no env/$name.txt to lock"
      specs=(--file "env/$name.txt")
    fi
    pins=$(create_environment "$name" --dry-run --json --prefix "$cache/solve" "${specs[@]}" | "$python" -c '
import json, sys
solution = json.load(sys.stdin)
if not solution["success"]:
    sys.exit("\n".join(solution["solver_problems"]))
packages = solution["actions"]["LINK"]
print(*sorted("{name}={version}={build}".format(**p) for p in packages), sep="\n")')
    echo "$pins" >"env/lock/$name.txt"
    [[ $name != aarch64 ]] || lock_debian_packages
  done
}
