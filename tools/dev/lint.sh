# Runs every linter on every file that git does not ignore.

sources() {
  git ls-files --cached --others --exclude-standard -- "$@" | while read -r file; do
    [[ ! -e $file ]] || echo "$file"
  done
}

lint_clang_format() {
  local mode=(--dry-run --Werror)
  ! $fix || mode=(-i)
  sources '*.cc' '*.h' '*.cu' '*.cuh' | xargs clang-format "${mode[@]}"
}

lint_clang_tidy() {
  local prefix cuda flags header status=0 users
  command_bazel build //proto/... //base:version //client/cpp:quick_start \
    //server/rpc/http:page_files || return
  prefix=$(environment cpu)
  cuda=$(cuda_environment)
  flags=(-std=c++23 -DNDEBUG --target=x86_64-conda-linux-gnu
    --sysroot="$prefix/x86_64-conda-linux-gnu/sysroot" --gcc-toolchain="$prefix" -I.
    -isystem bazel-bin/proto -isystem "$prefix/include" -isystem "$cuda/include"
    -isystem "$cuda/targets/x86_64-linux/include" -idirafter "$(echo "$prefix"/lib/gcc/*/*/include)"
    -isystem bazel-bin -DSPDLOG_COMPILED_LIB -DSPDLOG_FMT_EXTERNAL -fno-caret-diagnostics)
  users='^(bench/serve|client|fuzz|proto|server/(loader|rpc))/|^server/[a-z_]+\.cc$'
  mkdir -p out/lint
  sources '*.cc' | awk -v users="$users" \
    '{ print >("out/lint/" ($0 ~ users ? "grpc" : /_test\.cc$/ ? "test" : "std") ".txt") }'
  for header in std test grpc; do
    clang-22 "${flags[@]}" -fpch-instantiate-templates -x c++-header "bazel/precompiled/$header.h" \
      -o "out/lint/$header.pch" || return
    xargs -a "out/lint/$header.txt" -P "$(nproc)" -I{} \
      clang-tidy --quiet {} -- "${flags[@]}" -include-pch "out/lint/$header.pch" || status=1
  done
  return $status
}

lint_buildifier() {
  local mode=(-mode=check -lint=warn)
  ! $fix || mode=(-mode=fix -lint=fix)
  # The build is offline, so it uses Bazel's own C++ rules.
  sources '*BUILD' WORKSPACE '*.bzl' | xargs buildifier "${mode[@]}" \
    -warnings=-native-cc-binary,-native-cc-library,-native-cc-test,-native-cc-info
}

lint_buf() {
  ! $fix || buf format --write proto
  buf format --diff --exit-code proto && buf lint proto &&
    buf breaking proto --against tests/released/api.binpb
}

# The Python client's messages are committed, so that installing it needs no protoc. They use only
# what every runtime since 3.20 has, so protoc's demand for one as new as itself is taken out.
lint_messages() {
  local fresh=out/messages/rondo/v1 own=client/python/rondo/v1
  rm -rf out/messages && mkdir -p out/messages
  "$(environment python)/bin/protoc" -Iproto --{python,pyi}_out=out/messages rondo/v1/{rondo,training}.proto ||
    return
  sed -i -e '/^_runtime_version/,/^)/d' -e '/runtime_version\|^# NO CHECKED-IN\|^# Protobuf Python/d' $fresh/*.py
  ! $fix || cp $fresh/* $own
  diff -q -x '__*' $fresh $own || { say "run ./dev lint --fix messages" && return 1; }
}

lint_ruff() {
  ! $fix || { ruff format --quiet && ruff check --quiet --fix-only; }
  ruff format --quiet --check && ruff check --quiet
}

lint_mypy() { sources '*.py' ':!tests' ':!*_pb2.py' | xargs mypy --no-error-summary; }

lint_shellcheck() {
  shellcheck --external-sources --check-sourced dev .ci/run tools/gpu/run-tests \
    tools/cluster/{isolate,node} tools/image/podman fuzz/clang
}

lint_actionlint() { actionlint; }

lint_hadolint() { hadolint deploy/images/Dockerfile; }

lint_helm() { helm lint --quiet --strict deploy/helm/rondo --set models.volume.configMap.name=models; }

# expect_file FILE TEXT: a generated file is up to date, or is made so.
expect_file() {
  ! $fix || echo "$2" >"$1"
  diff -u "$1" - <<<"$2" || { say "$1 is stale; run ./dev lint --fix variants" && return 1; }
}

# The copies of env/variants.ini, and of the version, in the chart and the docs.
lint_variants() {
  local chart=deploy/helm/rondo page=docs/deploy.md
  expect_file $chart/variants.yaml "$(variants_for_helm)" &&
    expect_file $chart/Chart.yaml "$(sed -E "s/^(version|appVersion): .*/\1: $(rondo_version)/" $chart/Chart.yaml)" &&
    expect_file $page "$(sed '/^| variant | image |/,$d' $page && command_variants &&
      sed -n '/^| variant | image |/,$p' $page | sed -n '/^$/,$p')"
}

command_lint() {
  local fix=false linter failed=0
  local linters=(clang_format buildifier buf messages ruff mypy shellcheck actionlint hadolint helm variants clang_tidy)
  if [[ ${1-} == --fix ]]; then
    fix=true
    shift
  fi
  (($# == 0)) || linters=("${@//-/_}")
  variant=cuda # clang-tidy reads the GPU's host code too.
  use_environment deploy
  use_environment python
  use_environment lint
  for linter in "${linters[@]}"; do
    [[ $(type -t "lint_$linter") == function ]] || die "unknown linter \"${linter//_/-}\""
    say "${linter//_/-}"
    "lint_$linter" || failed=$((failed + 1))
  done
  echo "$((${#linters[@]} - failed)) passed, $failed failed"
  ((failed == 0))
}
