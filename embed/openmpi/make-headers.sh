#!/bin/sh
# Makes the internal headers of an installed Open MPI from the source archive of the same release:
# make-headers.sh MPICC ARCHIVE FOLDER
#
# Only `configure` runs, with those of the installation's options that change its structures.
# FOLDER/flags then holds the compiler's flags.
set -eu
mpicc=$1
archive=$2

refuse() {
    echo "taglane: $*" >&2
    exit 1
}

[ -f "$archive" ] || refuse "the source archive $archive was not found"
ompi_info=$(dirname "$(command -v "$mpicc")")/ompi_info
installed=$("$ompi_info" --version | sed -n 's/^Open MPI v\([0-9.]*\).*/\1/p')
[ -n "$installed" ] || refuse "$ompi_info does not tell the version of Open MPI"

rm -rf "$3"
mkdir -p "$3/source" "$3/build"
folder=$(cd "$3" && pwd)
tar -xf "$archive" -C "$folder/source" --strip-components=1 --exclude='*/docs/_build' ||
    refuse "$archive cannot be unpacked"
[ -f "$folder/source/ompi/mca/pml/pml.h" ] || refuse "$archive is not Open MPI's source"
number() { sed -n "s/^$1=//p" "$folder/source/VERSION"; }
version=$(number major).$(number minor).$(number release)
[ "$version" = "$installed" ] ||
    refuse "$archive is Open MPI $version, and $mpicc is $installed; they must be one release"

options=$("$ompi_info" -c | sed -n 's/^ *Configure command line: //p' | tr "'" '\n')
features='debug|mem-debug|mem-profile|memchecker|peruse|ipv6|heterogeneous|sparse-groups|timing'
packages='ft|threads|max-[a-z-]*'
# In 5.0 a component has what CUDA needs, and no structure depends on it.
[ "$(number major)" != 4 ] || packages="$packages|cuda"
kept=$(echo "$options" | grep -E "^--((en|dis)able-($features)|with(out)?-($packages))(=|$)" || true)

# The option for a library: where the installation has it, or else wherever its headers are.
locate() {
    named=$(echo "$options" | sed -n "s/^--with-$1=//p")
    for prefix in "$named" "$(dirname "$ompi_info")/.." "$(pkg-config --variable=prefix "$1" || true)"; do
        if [ -f "$prefix/include/$2" ]; then
            echo "--with-$1=$(cd "$prefix" && pwd)"
            return
        fi
    done
    refuse "Open MPI's headers need those of $1; install its development package"
}
libraries="$(locate libevent event2/event.h) $(locate hwloc hwloc.h) $(locate pmix pmix.h)"

echo "Configuring Open MPI $version, which takes about a minute"
cd "$folder/build"
unused='--without-prrte --disable-mpi-fortran --disable-oshmem --disable-io-romio --disable-sphinx
    --without-ucx --without-ucc --without-ofi --without-libfabric --without-hcoll --without-psm2
    --without-portals4 --without-xpmem --without-knem --without-lustre --without-gpfs
    --without-pvfs2 --without-ime --without-rocm --without-usnic --without-libnl
    --without-libltdl --without-treematch --disable-dependency-tracking'
# shellcheck disable=SC2046,SC2086 # Each of these is a list of options.
{
    ../source/configure --no-create --no-recursion $unused $libraries $kept CFLAGS=-O0 &&
        ./config.status $(sed -n 's/^config_headers="\(.*\)"$/\1/p' config.status) \
            opal/include/opal/version.h ompi/include/ompi/version.h
} >configure.log 2>&1 || {
    tail -n 5 configure.log >&2
    refuse "Open MPI's configure failed; $PWD/configure.log has its output"
}

{
    for tree in build source; do
        for part in . opal/include ompi/include orte/include; do
            echo "-isystem $folder/$tree/$part"
        done
    done
    for library in $libraries; do
        [ "${library#*=}" = /usr ] || echo "-idirafter ${library#*=}/include"
    done
} >"$folder/flags"
