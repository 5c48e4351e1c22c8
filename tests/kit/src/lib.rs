//! What the end-to-end tests share. Everything here drives the real `belay` binary, in temporary
//! folders and on loopback.

mod mcp;
mod mock;
mod postgres;
mod world;

use std::time::{Duration, Instant};

pub use belay_plugins as guests;
pub use mcp::{Answer, Mcp};
pub use mock::{Mock, Received, respond};
pub use postgres::{Postgres, free_port};
pub use world::{Ran, Running, World};

/// A new [`World`] around the binary that cargo built for this test.
#[macro_export]
macro_rules! world {
    () => {
        $crate::World::new(env!("CARGO_BIN_EXE_belay"), env!("CARGO_TARGET_TMPDIR"))
    };
}

/// Long enough that only a hang reaches it, on however busy a machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Waits for something that another process does.
#[track_caller]
pub fn until<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        match look() {
            Some(found) => return found,
            None if start.elapsed() > PATIENCE => panic!("gave up waiting until {what}"),
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

/// Says that a test is skipped for want of an outside program. In CI nothing may be skipped.
pub fn skip(test: &str, missing: &str) {
    assert!(std::env::var_os("BELAY_TEST_ALL").is_none(), "{test} needs {missing}");
    // Written past the test harness, which would hide it.
    let note = format!("skipped {test}: it needs {missing}, which .ci/run installs\n");
    std::io::Write::write_all(&mut std::io::stderr(), note.as_bytes()).unwrap();
}

/// A path in the repository.
pub fn in_repo(path: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(path)
}

pub fn on_path(program: &str) -> Option<std::path::PathBuf> {
    let path = std::env::var_os("PATH")?;
    std::env::split_paths(&path).map(|folder| folder.join(program)).find(|file| file.exists())
}
