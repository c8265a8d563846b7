#!/bin/sh
# Builds the components for the Open MPI of an mpicc: build.sh MPICC RUST-ARCHIVE FOLDER [SOURCE-ARCHIVE]
#
# Internal headers that are made from the source archive stay in FOLDER/headers. Nothing is done if
# neither a source nor the Open MPI has changed.
set -eu
here=$(dirname "$0")
mpicc=$1 archive=$2 folder=$3 source=${4:-}
component=$folder/mca_pml_taglane.so

version=$("$here/check-version.sh" "$mpicc" "$source")
target="$version $("$mpicc" --showme) $source"
mkdir -p "$folder"
if [ "$target" != "$(cat "$folder/.target" 2>/dev/null)" ]; then
    rm -rf "$component" "$folder/headers"
    echo "$target" >"$folder/.target"
elif [ -f "$component" ] && [ -z "$(find "$0" "$archive" "$here/adapter" -newer "$component")" ]; then
    exit 0
fi

# Open MPI's internal headers are not written for -Wextra, so they count as the system's.
# They include one that is not installed, which is in missing/.
flags="-idirafter $here/missing"
if [ -n "$source" ]; then
    [ -f "$folder/headers/flags" ] || "$here/make-headers.sh" "$mpicc" "$source" "$folder/headers"
    flags=$(cat "$folder/headers/flags")
else
    for directory in $("$mpicc" --showme:incdirs); do
        flags="$flags -isystem $directory -isystem $directory/openmpi"
    done
fi
# Its inline free lists use a 16-byte compare-and-swap.
case $("$mpicc" -dumpmachine) in
x86_64*) flags="$flags -mcx16" ;;
esac

echo "Building $component for Open MPI $version"
object=$folder/adapter.o
trap 'rm -f "$object" "$component.part"' EXIT
# shellcheck disable=SC2046,SC2086 # The flags are lists.
$("$mpicc" --showme:command) -std=gnu11 -O2 -g -fPIC -fno-plt -fvisibility=hidden \
    -Wall -Wextra -Werror $flags $("$mpicc" --showme:compile) -r -o "$object" "$here"/adapter/*.c

# Open MPI unloads its components, but the Rust runtime may have registered thread destructors.
link() {
    "$mpicc" -shared -o "$component.part" "$object" "$archive" -lpthread -ldl -lm \
        -Wl,--version-script="$here/adapter/exports.map" -Wl,--gc-sections -Wl,-z,nodelete "$@"
}
# The first link shows that this Open MPI has every symbol. The second needs none of its internal
# ones, nor any library but libmpi, so that it loads in another release too and can refuse that.
link -Wl,--no-undefined -Wl,--copy-dt-needed-entries -Wl,--strip-all
objcopy --wildcard -W 'ompi_*' -W 'opal_*' -W 'orte_*' -W 'mca_*' -W 'PMIx_*' "$object"
link
mv "$component.part" "$component"

# Open MPI finds a component by its file's name, so each of the others is a link to that object.
nm --dynamic --defined-only "$component" | grep -o 'mca_[a-z]*_taglane' | while read -r name; do
    [ "$name" = mca_pml_taglane ] || ln -sf mca_pml_taglane.so "$folder/$name.so"
done
