#!/bin/sh
# Runs a command in the environment that tests expect: test-env.sh [--only-tests] COMMAND...
#
# A cluster's shell sets variables for MPI, UCX and libfabric, and those would change what a test
# runs on. All are removed, except the tests' own and the paths of libraries to test against.
#
# Cargo passes --only-tests, since it starts the programs of `cargo run` this way too.
if [ "$1" = --only-tests ]; then
    shift
    case $1 in
    */deps/* | */rust_out) ;;
    *) exec "$@" ;;
    esac
fi

for name in $(env | sed -En 's/^((FI|UCX|OMPI|TAGLANE|PMI|PMIX|SLURM)_[A-Za-z0-9_]*)=.*/\1/p'); do
    case $name in
    TAGLANE_TEST_* | TAGLANE_*_LIB | FI_PROVIDER_PATH | UCX_MODULE_DIR) ;;
    *) unset "$name" ;;
    esac
done

# Tests never leave this host.
export UCX_NET_DEVICES=lo FI_TCP_IFACE=lo
export OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_btl_tcp_if_include=lo
exec "$@"
