//! The values that pass between a guest and its stage.

use std::{io, time::SystemTime};

pub use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// An open file, folder or listing of one stage. A closed handle gives `BADF`, and is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub(crate) u64);

/// What one call may stage.
#[derive(Clone, Copy, Debug)]
pub struct StageLimits {
    /// Bytes written, counting every write.
    pub bytes: u64,
    /// Files, folders and links made, changed, moved or removed.
    pub files: u64,
    /// Handles open at once, besides the preopens.
    pub handles: u64,
}

/// The limit that a call ran into, with its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Limit {
    #[error("the call wrote more than {0} bytes to files")]
    Bytes(u64),
    #[error("the call changed more than {0} files")]
    Files(u64),
    #[error("the call held more than {0} files open")]
    Handles(u64),
    /// The stage remembers each path that it looked up, and each separate range written.
    #[error("the call touched more than {0} paths and separate ranges")]
    Tracked(u64),
}

/// The observer ended the call, and remembers why.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the call was ended")]
pub struct Halt;

/// Meters and decides on what a stage is about to do.
pub trait Observer: Send + Sync {
    /// Before the guest learns anything of a path on the host: its content, listing, link target
    /// or metadata. `content` is false for metadata alone. Not called for what is only written.
    /// `path` is the resolved guest path that it had before the call moved anything.
    fn reads(&self, mount: usize, path: &str, content: bool) -> Result<(), Halt>;
    /// When a link is followed. What it leads to is announced by `reads`.
    fn follows(&self, _link: &str) {}
    /// Whether it wants `renames`, which costs a walk of each folder that is moved.
    fn watches_names(&self) -> bool {
        false
    }
    /// Before something gets another guest path: by a move or a link, or with its folder.
    fn renames(&self, _mount: usize, _from: &str, _to: &str) -> Result<(), Halt> {
        Ok(())
    }
    /// Before the guest gets the bytes.
    fn bytes_read(&self, count: u64) -> Result<(), Halt>;
}

/// An observer that allows everything.
#[derive(Clone, Copy, Debug)]
pub struct Unobserved;

impl Observer for Unobserved {
    fn reads(&self, _mount: usize, _path: &str, _content: bool) -> Result<(), Halt> {
        Ok(())
    }

    fn bytes_read(&self, _count: u64) -> Result<(), Halt> {
        Ok(())
    }
}

/// Why a file operation failed. Only `Errno` is for the guest; the others end the call.
#[derive(Debug, thiserror::Error)]
pub enum FsError {
    #[error(transparent)]
    Errno(#[from] Errno),
    #[error(transparent)]
    Limit(#[from] Limit),
    #[error("the call was ended")]
    Halt,
    /// belay's own storage failed.
    #[error("cannot stage the call's file changes: {0}")]
    Host(io::Error),
}

impl From<Halt> for FsError {
    fn from(Halt: Halt) -> Self {
        Self::Halt
    }
}

/// How to open a path: WASI's path, open and descriptor flags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OpenOptions {
    /// Follow a symbolic link in the last component.
    pub follow: bool,
    pub create: bool,
    pub directory: bool,
    pub exclusive: bool,
    pub truncate: bool,
    pub read: bool,
    pub write: bool,
}

/// What a handle was opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub read: bool,
    pub write: bool,
    /// It is a folder, and the call may change what the mount holds.
    pub mutate_directory: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    Fifo,
    Socket,
    BlockDevice,
    CharacterDevice,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Metadata {
    pub kind: FileKind,
    pub links: u64,
    pub size: u64,
    pub accessed: SystemTime,
    pub modified: SystemTime,
    pub changed: SystemTime,
    /// Equal for two names of one file, and for nothing else: WASI's metadata hash.
    pub identity: (u64, u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NewTime {
    Keep,
    Now,
    At(SystemTime),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DirEntry {
    pub name: String,
    pub kind: FileKind,
}

/// An attempt that the stage refused. The guest saw `PERM`, or `NOENT` when it looked for a masked path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Denial {
    /// The guest path.
    pub path: String,
    pub write: bool,
    pub reason: DenialReason,
    pub mount: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "kebab-case")]
pub enum DenialReason {
    #[error("it is outside the mounts")]
    Outside,
    /// The mount, or the whole call, has no write access.
    #[error("it is read-only")]
    ReadOnly,
    /// `by_default` tells a default denial, which the mount's `allow` can lift, from its own `deny`.
    #[error("it matches the denied pattern `{pattern}`")]
    Denied { pattern: String, by_default: bool },
    #[error("it belongs to belay")]
    Masked,
    /// The file has another name, which is denied, or the mount is too large to find out.
    #[error("it is a hard link, and its other names may be denied")]
    HardLink,
    #[error("it is a FIFO, socket or device")]
    Special,
}
