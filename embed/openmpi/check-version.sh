#!/bin/sh
# Says why the component cannot be built with the given mpicc, if it cannot.
set -eu
mpicc=$1

refuse() {
    echo "taglane: $*" >&2
    exit 1
}

command -v "$mpicc" >/dev/null ||
    refuse "$mpicc was not found; install Open MPI 4.1 (Debian: libopenmpi-dev) or set MPICC"
version=$("$mpicc" --showme:version 2>&1 | sed -n 's/.*Open MPI \([0-9][0-9.]*\).*/\1/p')
case $version in
4.1.[01]) refuse "Open MPI $version is not supported; the component needs 4.1.2 or a later 4.1" ;;
4.1.*) ;;
'') refuse "$mpicc is not Open MPI's; set MPICC to the mpicc of Open MPI 4.1" ;;
*) refuse "Open MPI $version is not supported, only 4.1; set MPICC to the mpicc of that version" ;;
esac
for directory in $("$mpicc" --showme:incdirs); do
    for headers in "$directory" "$directory/openmpi"; do
        if [ -f "$headers/ompi/mca/pml/pml.h" ]; then exit 0; fi
    done
done
refuse "this Open MPI has no internal headers; configure it with --with-devel-headers"
