#!/bin/sh
# Rewrites src/bindings.rs from the installed libfabric headers. Needs bindgen, rustfmt and perl.
#
# Use the headers of 1.17: src/lib.rs asks for the symbol versions that go with their layouts.
# No functions are generated, since bindgen's loader cannot ask for a symbol's version.
set -eu
cd "$(dirname "$0")"

header=$(mktemp --suffix=.h)
trap 'rm -f "$header"' EXIT
printf '#include <rdma/%s.h>\n' fabric fi_atomic fi_cm fi_domain fi_endpoint fi_errno fi_rma >"$header"

constants='MAJOR_VERSION|MINOR_VERSION|MSG|RMA|ATOMIC|READ|WRITE|RECV|SEND|TRANSMIT|REMOTE_(READ|WRITE)'
constants="$constants|COMPLETION|INJECT|(INJECT|TRANSMIT|DELIVERY)_COMPLETE|ORDER_SAW"
constants="$constants|CONTEXT2?|RX_CQ_DATA|MR_(LOCAL|VIRT_ADDR|ALLOCATED|PROV_KEY|ENDPOINT)"
constants="$constants|SOCKADDR|ENABLE|OPT_ENDPOINT|E(AGAIN|AVAIL|NODATA|NOKEY|NOMEM|NOSYS)"
# Types that are only pointed to, and types that only the uncalled entries below mention.
opaque='fid_wait|fi_ops_(tagged|collective)|fi_(atomic|device|link)_attr'
unused='fid_(pep|eq|poll|cntr|stx|mc|av_set)|fi_(eq|wait|poll|cntr|av_set|collective|mr)_attr.*'
unused="$unused|fi_collective_op"
# Structures that taglane never makes, or fills in whole.
no_default='fid(_.*)?|fi_(info|context2|msg|msg_(rma|atomic)|ioc|(ep|domain|fabric|bus)_attr.*)|iovec'

bindgen "$header" --output src/bindings.rs \
    --generate types,vars --no-doc-comments --no-layout-tests --no-prepend-enum-name \
    --size_t-is-usize --with-derive-default --no-default "$no_default" \
    --allowlist-var "FI_($constants)" \
    --allowlist-type 'fi_info|fi_context2|fi_cq_msg_entry|fid_(fabric|domain|av|cq|ep|mr)' \
    --opaque-type "$opaque|$unused" --blocklist-type "$unused"
rustfmt --edition 2024 src/bindings.rs

# The entries of the objects' tables that are called. The others keep only their places.
called='close|bind|control|domain|trywait|av_open|cq_open|endpoint|reg|insert|remove|read|readerr'
called="$called|getopt|setname|getname|recv|sendmsg|readmsg|writemsg"
called="$called|(readwrite|compwrite)(msg|valid)"
CALLED=$called perl -0pi -e '
    s/^    pub (?!(?:$ENV{CALLED}):)\w+:\K\s+::std::option::Option<.*?>,$/ usize,/gms
' src/bindings.rs
