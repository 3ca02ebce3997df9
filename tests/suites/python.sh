# shellcheck shell=bash
# The suites of the Python package.
: "${parts:?is set by tests/run}" "${scratch:?is set by tests/run}"

usual+=(python)
slow+=(old_python)

# new_environment PYTHON REQUIREMENT...: makes the virtual environment that the tests use, afresh.
new_environment() {
    need_packages git openssl
    "$1" -m venv --clear "$parts/package"
    "$parts/package/bin/pip" install --quiet --no-compile pytest "${@:2}"
}

test_package() { run_tests cargo test --locked --test cluster -- --ignored python::; }

suite_python() {
    need_python_tools
    local tools=$parts/python/bin source=$PWD
    "$tools/ruff" check --no-cache python
    "$tools/ruff" format --no-cache --check python
    "$tools/pip" wheel --quiet --no-deps --wheel-dir "$scratch" ./python
    new_environment /usr/bin/python3 "$scratch"/ranq-*.whl types-grpcio types-protobuf types-PyYAML hatchling
    local mypy=(env -C "$scratch" "$tools/mypy" --strict --python-executable "$parts/package/bin/python")
    "${mypy[@]}" --package ranq
    "${mypy[@]}" "$source/python/hatch_build.py"
    "${mypy[@]}" "$source/examples/pipeline"
    test_package
    on_hosts pipeline::
}

# pip installs the last commit, and not the working tree.
suite_old_python() {
    need_conda old_python python=3.10
    local oldest
    read -ra oldest < <(sed -n 's/^dependencies = \[\(.*\)\]/\1/p' python/pyproject.toml | tr -d '",' | sed 's/>=/==/g')
    new_environment "$parts/old_python/bin/python" "git+file://$PWD#subdirectory=python" "${oldest[@]}"
    "$parts/package/bin/pip" list 2>/dev/null | grep -E '^(grpcio|protobuf) '
    test_package
}
