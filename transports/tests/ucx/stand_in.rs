//! Builds `stand_in.c`. The suites in `tests/` include this file too.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::{env, fs};

/// The path of the stand-in round the UCX under test. It is built beside the test, once.
pub static STAND_IN: LazyLock<String> = LazyLock::new(|| {
    let (source, real) = (include_str!("stand_in.c"), env::var("TAGLANE_UCX_LIB").ok());
    let mut hasher = DefaultHasher::new();
    (source, &real).hash(&mut hasher);
    let name = format!("libucp-stand-in-{:x}.so", hasher.finish());
    let path = env::current_exe().unwrap().with_file_name(name);
    if !path.exists() {
        let draft = path.with_extension(format!("{:x}", fastrand::u64(..)));
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o"]);
        cc.arg(&draft)
            .args(["-xc", "-", "-xnone", "-ldl", "-Wl,--no-as-needed"]);
        cc.arg(real.as_deref().unwrap_or("-lucp"));
        let folder = real.as_deref().and_then(|real| Path::new(real).parent());
        cc.args(folder.map(|folder| format!("-Wl,-rpath,{}", folder.display())));
        let mut cc = cc.stdin(Stdio::piped()).spawn().expect("a C compiler");
        cc.stdin
            .take()
            .unwrap()
            .write_all(source.as_bytes())
            .unwrap();
        assert!(cc.wait().unwrap().success(), "libucx-dev is needed");
        fs::rename(draft, &path).unwrap();
    }
    path.display().to_string()
});
