# Builds the container images with podman, tries them and pushes them.

run_podman() { (use_environment image && RONDO_PODMAN_HOME=$cache/podman tools/image/podman "$@"); }

own_image_name() { echo "$(image_name "$variant")$(! cross_building || echo -aarch64)"; }

image_archive() { echo "out/images/$(own_image_name | tr : -).tar.gz"; }

# The prefix with the image's glibc.
system_environment() { if cross_building; then environment cross; else environment image; fi; }

# What the programs and NVIDIA's driver need of glibc, and the loader's cache, without which
# NVIDIA's container toolkit may not register the driver's libraries.
add_system() {
  local sysroot
  sysroot=$(system_environment)/$(triplet)/sysroot
  mkdir -p "$1"/{etc/ld.so.conf.d,models,usr/lib64}
  ln -s usr/lib64 "$1/lib64"
  install -m755 "$sysroot"/lib64/{ld-linux-*.so.?,lib{c.so.6,dl.so.2,m.so.6,pthread.so.0,resolv.so.2,rt.so.1}} "$1/usr/lib64"
  echo 'include /etc/ld.so.conf.d/*.conf' >"$1/etc/ld.so.conf"
  if cross_building; then
    ln -s usr/lib64 "$1/lib" # Where its programs look for the loader.
  else
    "$sysroot/sbin/ldconfig" -r "$1" -X
  fi
  echo 'rondo:x:65532:65532::/:' >"$1/etc/passwd"
  echo 'rondo:x:65532:' >"$1/etc/group"
}

# Fills a folder with one tree for each of the image's layers.
fill_context() {
  local context=$1 prefixes
  prefixes=("$(libraries)")
  ! cross_building || prefixes+=("$(environment cpu)") # For CLI11, and for the text of the GPL.
  rm -rf "$context"
  pack_programs "$context/rondo/opt/rondo"
  add_system "$context/system"
  mkdir -p "$context/cuda/opt/rondo/lib"
  if [[ $variant != cpu ]]; then
    add_cuda_libraries "$context/cuda/opt/rondo"
    prefixes+=("$(cuda_environment)")
  fi
  "$(environment python)/bin/python" tools/image/inventory.py --image "$(own_image_name)" \
    --created "$(commit_time)" --context "$context" --system "$(system_environment)" \
    --triplet "$(triplet)" --output "$context/rondo/opt/rondo/share" "${prefixes[@]}"
  install -Dm644 -t "$context/rondo/opt/rondo/share/licenses/rondo" LICENSE NOTICE.md
  chmod -R a+rX "$context"
}

commit_time() { TZ=UTC git log -1 --format=%cd --date=format-local:%FT%TZ; }

command_image() {
  local context=out/image-context name archive id options=()
  if [[ ${1:--} != -* ]]; then
    variant=$1
    shift
  fi
  no_arguments "$@"
  archs=${archs:-all}
  choose_variant
  name=$(own_image_name)
  archive=$(image_archive)
  fill_context $context
  ! cross_building || options=(--platform linux/arm64)
  # With one time for all files, a layer that has not changed keeps its digest.
  id=$(run_podman build --quiet --layers --timestamp 0 --file deploy/images/Dockerfile "${options[@]}" \
    --build-arg VERSION="$(rondo_version)" --build-arg VARIANT="$variant" \
    --build-arg ARCHS="$([[ $variant == cpu ]] || echo "$archs")" \
    --build-arg REVISION="$(git rev-parse HEAD)" --build-arg CREATED="$(commit_time)" $context)
  mkdir -p out/images
  # `podman save` would put "localhost/" before the name.
  run_podman push --quiet "$id" "docker-archive:/dev/stdout:$name" | gzip >"$archive"
  run_podman rmi "$id" >/dev/null
  rm -r $context
  say "$archive holds $name in $(($(stat -c%s "$archive") / 1000000)) MB; docker load and podman load read it"
}

command_image_test() {
  need_root image-test
  command_image "$@"
  use_environment image
  use_environment python
  RONDO_IMAGE=$root/$(image_archive) tools/cluster/isolate pytest -q tests/test_image.py
}

command_login() {
  (($# == 2)) && [[ $1 == */* && -n $2 ]] || die "login takes a repository, as in HOST/TEAM/rondo, and a user"
  run_podman login --username "$2" --password-stdin "${1%%/*}"
}

command_push() {
  local release tags tag
  (($# == 3)) && [[ $2 == */* ]] || die "push takes a variant, a repository as in HOST/TEAM/rondo, and main or a release's tag"
  variant=$(resolve_variant "$1")
  [[ $3 == main || $3 == "v$(rondo_version)" ]] ||
    die "\"$3\" is neither main nor v$(rondo_version), the version in base/version.h"
  [[ -f $(image_archive) ]] || die "there is no $(image_archive); run ./dev image $variant"
  release=${3#v}
  tags=("$release-$(tag_suffix "$variant")")
  [[ $variant != "$(matrix default.cuda)" ]] || tags+=("$release-cuda")
  run_podman load --quiet --input "$(image_archive)"
  for tag in "${tags[@]}"; do run_podman push "$(image_name "$variant")" "$2:$tag"; done
  run_podman rmi "$(image_name "$variant")" >/dev/null
}
