#!/bin/sh
# Prints the version of the Open MPI that an mpicc belongs to, or says why the components cannot be
# built for it: check-version.sh MPICC [SOURCE-ARCHIVE]
set -eu
mpicc=$1

refuse() {
    echo "taglane: $*" >&2
    exit 1
}

command -v "$mpicc" >/dev/null ||
    refuse "$mpicc was not found; install Open MPI 4.1 or 5.0 (Debian: libopenmpi-dev) or set MPICC"
version=$("$mpicc" --showme:version 2>&1 | sed -n 's/.*Open MPI \([0-9][0-9.]*\).*/\1/p')
case $version in
4.1.[01]) refuse "Open MPI $version is not supported; the component needs 4.1.2 or a later 4.1" ;;
4.1.* | 5.0.*) echo "$version" ;;
'') refuse "$mpicc is not Open MPI's; set MPICC to the mpicc of Open MPI 4.1 or 5.0" ;;
*) refuse "Open MPI $version is not supported, only 4.1 and 5.0; set MPICC to the mpicc of one" ;;
esac
[ -z "${2:-}" ] || exit 0

# Packages of 5.0 may have all internal headers but those of its threads.
case $version in
4.*) needed=ompi/mca/pml/pml.h ;;
*) needed=opal/mca/threads/pthreads/threads_pthreads_mutex.h ;;
esac
for directory in $("$mpicc" --showme:incdirs); do
    if [ -f "$directory/$needed" ] || [ -f "$directory/openmpi/$needed" ]; then exit 0; fi
done
refuse "this Open MPI lacks its internal headers. Get its source, such as" \
    "https://download.open-mpi.org/release/open-mpi/v${version%.*}/openmpi-$version.tar.bz2," \
    "and run \`make openmpi OPENMPI_SOURCE=ARCHIVE\`; or configure it with --with-devel-headers"
