# shellcheck shell=bash
# Checks of what commands print, for the tests that run against an installed copy. They leave the
# last command's output in the file `output` of the current directory.

fail() {
    cat output
    echo "$0: FAILED: $*"
    exit 1
}

# Usage: expect STATUS PATTERN COMMAND...
expect() {
    local status=0
    timeout -k 5 120 "${@:3}" >output 2>&1 || status=$?
    [ "$status" = "$1" ] || fail "exit status $status from ${*:3}"
    also "$2"
    echo "ok: ${*:3}"
}

# The last command printed this too.
also() {
    grep -Eq -- "$1" output || fail "no line matches '$1'"
}
