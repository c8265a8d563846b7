#!/bin/sh
# Regenerates src/bindings.rs. Needs perl, and Debian 12's bindgen and libucx-dev: the headers must
# be those of UCX 1.13, the oldest supported release, since newer ones only append to its structures.
set -eu
cd "$(dirname "$0")"

functions='ucp_(config_(read|modify|release)|init_version|cleanup|context_print_info'
functions="$functions|worker_(create|destroy|query|print_info|release_address|progress|get_efd|arm)"
functions="$functions|worker_(set_am_recv_handler|flush_nbx)|ep_(create|close_nbx|flush_nbx|print_info)"
functions="$functions|mem_(map|unmap|query)|rkey_(pack|buffer_release|ptr|destroy)|ep_rkey_unpack"
functions="$functions|(am_send|put|get|atomic_op)_nbx|request_(check_status|free))|ucs_status_string"
types='ucp_(params_field|feature|(worker|ep|mem_map)_params_field|(worker|mem)_attr_field'
types="$types|worker_flags_t|ep_close_flags_t|op_attr_t|send_am_flags|am_cb_flags"
types="$types|am_recv_attr_t|am_handler_param_field|dt_type)"
# Parameters that taglane leaves zero, and what only they mention.
opaque='ucp_request_param_t__bindgen_ty_[12]'
unused='ucp_(send|(stream|tag)_recv|am_recv_data)_nbx_callback_t|ucp_tag_(recv_info(_t)?|t)'
# Structures that taglane never makes, or fills in whole.
no_default='ucs_sock_addr|ucp_(err_handler|am_recv_param|am_handler_param|mem_map_params)'

bindgen /usr/include/ucp/api/ucp.h --output src/bindings.rs \
    --allowlist-function "$functions" --allowlist-type "$types" \
    --allowlist-var 'UCP_API_M(AJ|IN)OR|UCP_MEM_MAP_.*' \
    --opaque-type "$opaque" --blocklist-type "$unused" --no-default "$no_default|$opaque" \
    --blocklist-type 'FILE|_IO_.*|__off(64)?_t|sockaddr|sa_family_t' \
    --raw-line 'pub type FILE = ::std::os::raw::c_void;' \
    --raw-line 'pub type sockaddr = ::std::os::raw::c_void;' \
    --no-doc-comments --no-layout-tests --no-prepend-enum-name --no-derive-debug \
    --size_t-is-usize --with-derive-default
rustfmt --edition 2024 src/bindings.rs

# The functions are loaded at run time, so their declarations go to `api!` in src/lib.rs.
perl -0pi -e '
    s/^extern "C" \{\n(.*?)^\}\n/$functions .= $1; ""/gmse;
    $_ .= "api! {\n$functions}\n";
' src/bindings.rs
