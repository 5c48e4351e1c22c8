//! What a finished stage would do to the host's files.

use std::{
    collections::{BTreeMap, HashSet},
    path::{Path, PathBuf},
    rc::Rc,
    sync::Arc,
};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    CommitError, Diff, FileKind, Mounts, diff,
    image::Readable,
    journal::{Epoch, Versions},
    step::{self, MountPoint, Step},
    tree::{Gathered, Sequence, Tree},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ChangeKind {
    Created,
    Modified,
    Deleted,
    MovedFrom,
    MovedTo,
    /// Only its times change, or something passes through it.
    Touched,
}

/// A moved folder is two paths; what is in it is not listed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangedPath {
    pub guest: String,
    pub host: PathBuf,
    /// The innermost writable mount that holds it.
    pub mount: usize,
    pub kind: ChangeKind,
}

/// The net change to each path, in path order.
pub(crate) fn changed_paths<'a>(
    mounts: &[MountPoint],
    steps: impl IntoIterator<Item = &'a Step>,
) -> Vec<ChangedPath> {
    use ChangeKind::{Created, Deleted, Modified, MovedFrom, MovedTo, Touched};
    // For each path, the first thing that happened to it and the last.
    let mut history = BTreeMap::<&str, (ChangeKind, ChangeKind)>::new();
    for step in steps {
        let mut note = |path, kind| history.entry(path).or_insert((kind, kind)).1 = kind;
        match step {
            Step::Edit { path, .. } => note(path, Modified),
            Step::Create { path, .. } | Step::Link { path, .. } => note(path, Created),
            Step::Remove { path, .. } => note(path, Deleted),
            Step::Move { from, to, .. } => {
                note(from, MovedFrom);
                note(to, MovedTo);
            }
            Step::SetTimes { path, .. } => drop(history.entry(path).or_insert((Touched, Touched))),
        }
    }
    let describe = |(host, kinds): (&str, _)| {
        let kind = match kinds {
            (Created | MovedTo, Deleted | MovedFrom) => Touched,
            (Modified | Deleted | MovedFrom, Created | MovedTo) => Modified,
            (_, last) => last,
        };
        let (mount, guest) = step::locate(mounts, host);
        ChangedPath { guest, host: host.into(), mount, kind }
    };
    history.into_iter().map(describe).collect()
}

/// Steps, with the overlay that their data is still in.
pub(crate) struct Pending {
    pub tree: Box<Tree>,
    pub sequence: Sequence,
    pub mounts: Vec<MountPoint>,
    /// When everything that the overlay saw last held.
    pub epoch: Epoch,
    /// The versions that a rollback gives back to large files.
    pub restored: Versions,
}

impl Pending {
    pub fn new(
        tree: Box<Tree>,
        mounts: Vec<MountPoint>,
        epoch: Epoch,
    ) -> Result<Self, CommitError> {
        let (sequence, restored) = Default::default();
        let mut pending = Self { tree, sequence, mounts, epoch, restored };
        pending.sequence = pending.tree.sequence().map_err(|error| pending.failure(error))?;
        Ok(pending)
    }

    pub fn data(&self) -> Gathered<'_> {
        Gathered(&self.tree, &self.sequence)
    }

    /// Explains an error in reading the data.
    pub fn failure(&self, error: Errno) -> CommitError {
        match self.tree.torn() {
            Some(path) => CommitError::at(&self.mounts, &path, None),
            None => {
                let mount = self.mounts.iter().find(|mount| mount.writable);
                CommitError::at(&self.mounts, mount.map_or("/", |mount| &mount.host), Some(error))
            }
        }
    }
}

/// A call's file changes, ready to be shown and committed.
#[derive(Default)]
pub struct Changes {
    pub(crate) pending: Option<Box<Pending>>,
    /// The plugin that made them, and what it was granted.
    pub(crate) maker: Option<(Arc<str>, Arc<Mounts>)>,
    paths: Vec<ChangedPath>,
    bytes_written: u64,
}

impl std::fmt::Debug for Changes {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_list().entries(&self.paths).finish()
    }
}

impl Changes {
    pub(crate) fn new(
        tree: Box<Tree>,
        mounts: Vec<MountPoint>,
        epoch: Epoch,
        bytes_written: u64,
    ) -> Result<Self, CommitError> {
        let pending = Pending::new(tree, mounts, epoch)?;
        let paths = changed_paths(&pending.mounts, &pending.sequence.steps);
        if paths.is_empty() {
            return Ok(Self::default());
        }
        Ok(Self { pending: Some(Box::new(pending)), maker: None, paths, bytes_written })
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_none()
    }

    /// Every byte that the call wrote, if it changed anything.
    pub fn bytes_written(&self) -> u64 {
        self.bytes_written
    }

    /// Files, folders and links. A move counts once.
    pub fn files_changed(&self) -> u64 {
        self.paths.len() as u64 - self.count(ChangeKind::MovedFrom)
    }

    pub fn deleted(&self) -> u64 {
        self.count(ChangeKind::Deleted)
    }

    /// Paths that held something, and now hold something else.
    pub fn overwritten(&self) -> u64 {
        self.count(ChangeKind::Modified)
    }

    fn count(&self, kind: ChangeKind) -> u64 {
        self.paths().filter(|path| path.kind == kind).count() as u64
    }

    pub fn paths(&self) -> impl Iterator<Item = &ChangedPath> {
        self.paths.iter()
    }

    /// The paths that are not folders.
    pub fn files(&self) -> impl Iterator<Item = &ChangedPath> {
        let steps = self.pending.iter().flat_map(|pending| &pending.sequence.steps);
        let is_on_folder = |step: &Step| match step {
            Step::SetTimes { path, .. } => Path::new(path).is_dir(),
            _ => step.kind() == Some(FileKind::Directory),
        };
        let files: HashSet<&Path> =
            steps.filter(|step| !is_on_folder(step)).flat_map(Step::paths).map(Path::new).collect();
        self.paths().filter(move |path| files.contains(&*path.host))
    }

    /// A SHA-256 of the paths, and of what they hold before and after. It takes in no times, so an
    /// equal rerun gives an equal digest.
    pub fn digest(&self) -> Result<[u8; 32], CommitError> {
        let mut hasher = Sha256::new();
        let Some(pending) = &self.pending else { return Ok(hasher.finalize().into()) };
        let mut steps = pending.sequence.steps.clone();
        for step in &mut steps {
            match step {
                Step::Remove { inode, .. } => *inode = None,
                Step::SetTimes { before, after, .. } => (*before, *after) = Default::default(),
                _ => {}
            }
        }
        hasher.update(postcard::to_stdvec(&steps).map_err(|_| pending.failure(Errno::NOMEM))?);
        hasher.update(pending.data().sha256().map_err(|error| pending.failure(error))?);
        Ok(hasher.finalize().into())
    }

    pub fn diff(&self) -> Result<Diff, CommitError> {
        let Some(pending) = &self.pending else { return Ok(Diff::default()) };
        let data: Rc<dyn Readable> = Rc::new(pending.data());
        let steps = pending.sequence.steps.iter().collect();
        let commit = diff::Source { mounts: &pending.mounts, steps, made: None };
        let beneath = pending.tree.beneath().fork();
        let diff = diff::net(&[commit], beneath, &mut |_| Ok(Rc::clone(&data)));
        match pending.tree.torn() {
            Some(_) => Err(pending.failure(Errno::STALE)),
            None => Ok(diff?),
        }
    }
}
