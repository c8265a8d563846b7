//! Two network namespaces of a test's own, joined by veth pairs. No traffic can leave them.

use std::fs;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use crate::harness::*;

/// What gives the test its own namespace.
pub const WRAPPER: &[&str] = &["unshare", "--map-root-user", "--net", "--mount"];

pub fn ip(words: &str) -> String {
    let output = Command::new("ip").args(words.split(' ')).output();
    let output = output.expect("iproute2 is needed");
    assert!(output.status.success(), "ip {words}: {output:?}");
    String::from_utf8_lossy(&output.stdout).into()
}

/// Starts the peer in a second namespace, and joins the two by wires with these names.
pub fn spawn_host(wires: &[&str]) -> (Child, UnixStream) {
    let (child, mut socket) = spawn_peer(&["unshare", "--net", "--mount"]);
    pause(&mut socket);
    for wire in wires {
        let far = child.id();
        ip(&format!(
            "link add {wire} type veth peer name {wire} netns {far}"
        ));
    }
    resume(&mut socket);
    raise(wires, 1);
    (child, socket)
}

/// The peer's side of [`spawn_host`].
pub fn accept(wires: &[&str], socket: &mut UnixStream) {
    resume(socket);
    pause(socket);
    raise(wires, 2);
}

/// Makes the wires visible to UCX, which looks in `/sys` and only for those that are up.
fn raise(wires: &[&str], host: usize) {
    for (index, wire) in wires.iter().enumerate() {
        ip(&format!(
            "address add 192.0.2.{}/30 dev {wire}",
            4 * index + host
        ));
        ip(&format!("link set {wire} up"));
    }
    let mut mount = Command::new("mount");
    let mounted = mount.args(["-t", "sysfs", "sysfs", "/sys"]).status();
    assert!(mounted.unwrap().success());
    let is_up = |wire| ip(&format!("link show {wire}")).contains("state UP");
    wait_until("the links to come up", || wires.iter().all(is_up));
}

/// How many bytes have gone out over a wire.
pub fn sent(wire: &str) -> usize {
    let text = fs::read_to_string(format!("/sys/class/net/{wire}/statistics/tx_bytes"));
    text.unwrap().trim().parse().unwrap()
}
