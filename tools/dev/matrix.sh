# Reads env/variants.ini.

# matrix KEY: the value, or nothing.
matrix() { git config --file "$root/env/variants.ini" --default '' --get "$1"; }

# entries variant|platform: their names.
entries() {
  git config --file "$root/env/variants.ini" --name-only --list |
    sed -nE "s/^$1\.(.*)\.[a-z]+$/\1/p" | uniq
}

variants_that_are_on() {
  local name
  for name in $(entries variant); do
    [[ -n $(matrix "variant.$name.off") ]] || echo "$name"
  done
}

cuda_variants() { variants_that_are_on | sed /^cpu$/d; }

# The default, and then the others from new to old.
preferred_cuda_variants() {
  matrix default.cuda
  cuda_variants | tac | sed "/^$(matrix default.cuda)$/d"
}

# Prints the variant that $1 stands for, or says why that cannot be built here.
resolve_variant() {
  local name=$1 reason host
  [[ $name != cuda ]] || name=$(matrix default.cuda)
  grep -qxF -- "$name" <<<"$(entries variant)" ||
    die "unknown variant \"$name\"; there are $(variants_that_are_on | paste -sd' ') and cuda"
  reason=$(matrix "variant.$name.off")
  [[ -z $reason ]] || die "$name is off: $reason"
  host=$(uname -sm)
  host=${host,,}
  host=${host/ /-}
  reason=$(matrix "platform.$host.off")
  [[ -z $reason ]] || die "$host is off: $reason"
  [[ ,$(matrix "variant.$name.platforms"), == *,"$host",* ]] ||
    die "$name builds on $(matrix "variant.$name.platforms"), not on $host"
  echo "$name"
}

rondo_version() { sed -nE 's/.* kVersion = "(.*)";/\1/p' "$root/base/version.h"; }

# What follows the version in the tag of the variant $1: cpu, cuda13.0-cudnn9.
tag_suffix() {
  local cudnn
  cudnn=$(matrix "variant.$1.cudnn")
  echo "$1${cudnn:+-cudnn${cudnn%%.*}}"
}

image_name() { echo "rondo:$(rondo_version)-$(tag_suffix "$1")"; }

# For bazel/env.bzl: "NAME:TAG_SUFFIX:DRIVER:ARCHS ...".
variants_for_bazel() {
  local name
  for name in $(preferred_cuda_variants) cpu; do
    echo "$name:$(tag_suffix "$name"):$(matrix "variant.$name.driver"):$(matrix "variant.$name.archs")"
  done | paste -sd' '
}

variants_for_helm() {
  local name reason
  echo "# Written from env/variants.ini by ./dev lint --fix variants."
  echo "cuda: {tagSuffix: $(tag_suffix "$(matrix default.cuda)")}"
  for name in $(entries variant); do
    reason=$(matrix "variant.$name.off")
    if [[ -n $reason ]]; then
      echo "$name: {offBecause: \"$reason\"}"
    else
      echo "$name: {tagSuffix: $(tag_suffix "$name")}"
    fi
  done
}

command_variants() {
  local kind name reason key row
  if [[ $* == --json ]]; then
    echo "[$(variants_that_are_on | sed 's/.*/"&"/' | paste -sd,)]"
    return
  fi
  no_arguments "$@"
  echo "| variant | image | cuDNN | least driver | GPU architectures | platforms |"
  echo "| --- | --- | --- | --- | --- | --- |"
  for kind in variant platform; do
    for name in $(entries $kind); do
      reason=$(matrix "$kind.$name.off")
      row="| \`$name\`"
      [[ $name != "$(matrix default.cuda)" ]] || row+=", \`cuda\`"
      if [[ -n $reason ]]; then
        row+=" | off: $reason | | | |"
      else
        row+=" | \`$(image_name "$name")\`"
        for key in cudnn driver archs platforms; do row+=" | $(matrix "variant.$name.$key")"; done
      fi
      echo "${row//  / } |"
    done
  done
}
