# Fills the environment of aarch64 with the libraries that come from Debian and from a wheel.

# arm64_apt FOLDER apt-get|apt-cache ARGUMENTS: reads this machine's sources, and writes only to FOLDER.
arm64_apt() {
  command -v "$2" >/dev/null || die "building for aarch64 needs apt, with Debian 12 among its sources"
  mkdir -p "$1/lists/partial"
  "$2" -o Dir::State::lists="$1/lists" -o Dir::Cache="$1" -o Dir::State::status=/dev/null \
    -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)" "${@:3}"
}

lock_debian_packages() {
  local names pins
  mapfile -t names < <(sed 's/=.*//; s|$|/bookworm|' env/debian/aarch64.txt)
  arm64_apt "$cache/apt" apt-get -qq update
  pins=$(arm64_apt "$cache/apt" apt-cache show "${names[@]}" |
    awk '$1 == "Package:" { name = $2 } $1 == "Version:" { print name "=" $2 }')
  echo "$pins" >env/debian/aarch64.txt
}

# adopt PREFIX NAME VERSION PURL ARCHIVE: installs what PREFIX/pkgs/NAME has, and records it as
# conda would, for an image's bill of materials.
adopt() {
  local package=$1/pkgs/$2 files sum
  files=$(find "$package/lib" -mindepth 1 -printf '"lib/%P"\n' | paste -sd,)
  sum=$(sha256sum <"$5")
  cp -a "$package"/{include,lib} "$1"
  rm -r "${package:?}"/{include,lib}
  cat >"$1/conda-meta/$2.json" <<END
{"name": "$2", "version": "$3", "purl": "$4", "sha256": "${sum:0:64}", "files": [$files],
 "license": "in its folder of licences", "extracted_package_dir": "$package"}
END
}

add_debian_packages() {
  local prefix=$1 downloads=$2 pins file name version package
  mapfile -t pins <"$root/env/debian/aarch64.txt"
  arm64_apt "$downloads" apt-get -qq update
  (cd "$downloads" && arm64_apt "$downloads" apt-get -qq download "${pins[@]}") ||
    die "apt lacks some of env/debian/aarch64.txt; it needs Debian 12 among its sources, and after Debian's updates ./dev lock aarch64"
  for file in "$downloads"/*.deb; do
    name=$(dpkg-deb --field "$file" Package)
    version=$(dpkg-deb --field "$file" Version)
    package=$prefix/pkgs/$name
    mkdir -p "$package"/{include,lib,info/licenses} "$downloads/$name"/{usr/include,{,usr/}lib/aarch64-linux-gnu}
    dpkg-deb --extract "$file" "$downloads/$name"
    cp -a "$downloads/$name"/usr/include/. "$package/include"
    cp -a "$downloads/$name"/{,usr/}lib/aarch64-linux-gnu/. "$package/lib"
    cp "$downloads/$name/usr/share/doc/$name/copyright" "$package/info/licenses"
    adopt "$prefix" "$name" "$version" "pkg:deb/debian/$name@${version//+/%2B}?arch=arm64" "$file"
  done
}

add_onnxruntime() {
  local prefix=$1 downloads=$2 package=$1/pkgs/onnxruntime python own library
  python=$(environment python)/bin/python
  own=$(environment cpu)
  "$python" -m pip download --quiet --no-deps --only-binary=:all: --platform manylinux_2_28_aarch64 \
    --dest "$downloads" --requirement "$root/env/pypi/aarch64.txt"
  "$python" -m zipfile --extract "$downloads"/*.whl "$downloads"
  library=$(echo "$downloads"/onnxruntime/capi/libonnxruntime.so.*)
  install -D "$library" "$package/lib/libonnxruntime.so.1"
  ln -s libonnxruntime.so.1 "$package/lib/libonnxruntime.so"
  install -Dm644 -t "$package/info/licenses" "$downloads"/onnxruntime/{LICENSE,ThirdPartyNotices.txt}
  mkdir "$package/include"
  cp -r "$own/include/onnxruntime" "$package/include"
  adopt "$prefix" onnxruntime "${library##*.so.}" "pkg:pypi/onnxruntime@${library##*.so.}" "$downloads"/*.whl
}

complete_aarch64_environment() {
  local own
  own=$(environment cpu)
  add_debian_packages "$1" "$1/downloads"
  add_onnxruntime "$1" "$1/downloads"
  cp -r "$own/include/CLI" "$1/include" # CLI11 is all headers.
  rm -r "$1/downloads"
}
