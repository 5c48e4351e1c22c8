//! A commit is a list of steps, each of which holds what is needed to make it and to undo it.
//!
//! These types are the journal's stored format: changing one needs a new format version.

use rustix::io::Result;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    FileKind,
    host::{Inode, Time},
    image::{BLOCK, Image, Readable},
    path,
};

/// Paths are the host's, as they stand when the step's turn comes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    /// Made in place, which keeps the mode, owner, extended attributes and hard links.
    Edit {
        path: String,
        before: Image,
        after: Image,
        shared: bool,
    },
    Create {
        path: String,
        object: Object,
    },
    /// `shared` says that the file lives on under another name.
    Remove {
        path: String,
        object: Object,
        inode: Option<Inode>,
        shared: bool,
    },
    /// Never replaces anything.
    Move {
        from: String,
        to: String,
        print: Fingerprint,
    },
    Link {
        existing: String,
        path: String,
    },
    SetTimes {
        path: String,
        before: Times,
        after: Times,
    },
}

impl Step {
    /// The path that it changes. A move changes `source` too.
    pub fn path(&self) -> &str {
        match self {
            Self::Edit { path, .. }
            | Self::Create { path, .. }
            | Self::Remove { path, .. }
            | Self::Move { to: path, .. }
            | Self::Link { path, .. }
            | Self::SetTimes { path, .. } => path,
        }
    }

    /// What a move or a link starts from.
    pub fn source(&self) -> Option<&str> {
        match self {
            Self::Move { from: source, .. } | Self::Link { existing: source, .. } => Some(source),
            _ => None,
        }
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.source().into_iter().chain([self.path()])
    }

    /// What it makes, removes or moves. The other steps do not say.
    pub fn kind(&self) -> Option<FileKind> {
        match self {
            Self::Create { object, .. } | Self::Remove { object, .. } => Some(object.shape.kind()),
            Self::Move { print, .. } => Some(print.kind),
            _ => None,
        }
    }

    /// The name that a move or a removal leaves free.
    pub fn frees(&self) -> Option<&str> {
        match self {
            Self::Move { from: freed, .. } | Self::Remove { path: freed, .. } => Some(freed),
            _ => None,
        }
    }

    /// Whether it ties two names together, so that its path cannot be repaired on its own.
    pub fn ties_names(&self) -> bool {
        match self {
            Self::Move { .. } | Self::Link { .. } => true,
            Self::Edit { shared, .. } | Self::Remove { shared, .. } => *shared,
            Self::Create { .. } | Self::SetTimes { .. } => false,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Object {
    pub shape: Shape,
    /// With none, the umask and the process decide.
    pub attributes: Option<Attributes>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Shape {
    File(Image),
    Folder,
    Symlink(Vec<u8>),
}

impl Shape {
    pub fn kind(&self) -> FileKind {
        match self {
            Self::File(_) => FileKind::File,
            Self::Folder => FileKind::Directory,
            Self::Symlink(_) => FileKind::Symlink,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attributes {
    pub mode: u32,
    pub owner: (u32, u32),
    pub extended: Vec<(Vec<u8>, Vec<u8>)>,
}

/// The mode bits that lend a program its owner's or group's rights.
pub const SET_ID: u32 = 0o6000;

/// A time that is `None` is left as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Times {
    pub accessed: Option<Time>,
    pub modified: Option<Time>,
}

/// Enough to tell whether what was moved is still what it was, at a cost that does not grow with it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub kind: FileKind,
    size: u64,
    first_block: [u8; 32],
}

impl Fingerprint {
    pub fn of(kind: FileKind, content: &dyn Readable) -> Result<Self> {
        let size = content.size();
        let first_block = Sha256::digest(content.read(0..size.min(BLOCK))?).into();
        Ok(Self { kind, size, first_block })
    }
}

/// Where a mount stood when a commit was made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MountPoint {
    pub host: String,
    pub guest: String,
    pub writable: bool,
}

impl MountPoint {
    pub fn guest_path(&self, host: &str) -> Option<String> {
        path::below(host, &self.host).map(|rest| path::join(&self.guest, rest))
    }
}

/// The index of the innermost mount that holds a path, a writable one if possible, and its guest path.
pub fn locate(mounts: &[MountPoint], host: &str) -> (usize, String) {
    let holders = mounts.iter().enumerate().rev();
    holders
        .filter_map(|(index, mount)| Some((index, mount, mount.guest_path(host)?)))
        .max_by_key(|(_, mount, _)| (mount.writable, mount.host.len()))
        .map_or_else(|| (0, host.to_owned()), |(index, _, guest)| (index, guest))
}

/// The host folder of the outermost writable mount that holds a path. No move leaves it.
pub fn root_of<'a>(mounts: &'a [MountPoint], host: &'a str) -> &'a str {
    (mounts.iter())
        .filter(|mount| mount.writable && path::within(host, &mount.host))
        .map(|mount| mount.host.as_str())
        .min_by_key(|root| root.len())
        .unwrap_or_else(|| path::split(host).0)
}
