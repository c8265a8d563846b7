#!/bin/sh
# Rewrites src/bindings.rs from the installed libfabric headers. Needs bindgen and rustfmt.
#
# Use the headers of 1.17: src/lib.rs asks for the symbol versions that go with their layouts.
# No functions are generated, since bindgen's loader cannot ask for a symbol's version.
set -eu
cd "$(dirname "$0")"

header=$(mktemp --suffix=.h)
trap 'rm -f "$header"' EXIT
printf '#include <rdma/%s.h>\n' fabric fi_cm fi_domain fi_endpoint fi_errno fi_rma >"$header"

constants='MAJOR_VERSION|MINOR_VERSION|MSG|RMA|READ|WRITE|RECV|SEND|TRANSMIT|REMOTE_(READ|WRITE)'
constants="$constants|COMPLETION|INJECT|(INJECT|TRANSMIT|DELIVERY)_COMPLETE|ORDER_SAW"
constants="$constants|CONTEXT2?|RX_CQ_DATA|MR_(LOCAL|VIRT_ADDR|ALLOCATED|PROV_KEY|ENDPOINT)"
constants="$constants|SOCKADDR|ENABLE|OPT_ENDPOINT|E(AGAIN|AVAIL|NODATA|NOKEY|NOMEM|NOSYS)"
unused='fid_(pep|eq|wait|poll|cntr|stx|mc|av_set)|fi_ops_(tagged|atomic|collective)'
unused="$unused|fi_(eq|wait|poll|cntr|av_set|atomic|collective|mr|device|link)_attr"

bindgen "$header" --output src/bindings.rs \
    --generate types,vars --no-doc-comments --no-layout-tests --no-prepend-enum-name \
    --size_t-is-usize --with-derive-default \
    --allowlist-var "FI_($constants)" \
    --allowlist-type 'fi_info|fi_context2|fi_cq_msg_entry|fid_(fabric|domain|av|cq|ep|mr)' \
    --opaque-type "$unused"
rustfmt --edition 2024 src/bindings.rs
