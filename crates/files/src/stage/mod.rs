//! One call's view of its mounts: the host's files, with the call's own changes on top.

mod bare;
mod file;
mod folder;
mod guard;
mod redo;
mod resolve;
mod types;

use std::{collections::HashMap, sync::Arc};

pub use self::types::*;
pub(crate) use self::{redo::Hindrance, resolve::MAX_LINKS_FOLLOWED};
use crate::{
    Changes, CommitError, Journal, JournalError, Mounts, RunName,
    journal::{Beneath, Epoch},
    mounts::{Bar, DeniedInodes},
    tree::{Listing, NodeId, Tree},
};

/// Each remembered path or range takes a few hundred bytes of the host's memory.
const MAX_TRACKED: u64 = 500_000;

type Result<T> = std::result::Result<T, FsError>;

/// An open file or folder.
#[derive(Clone)]
struct Open {
    node: NodeId,
    mount: usize,
    read: bool,
    write: bool,
    /// The denial of a link that was followed to it, or of the name that a file was opened by.
    bar: Option<Bar>,
    /// The observer has been told that its content is read.
    announced: bool,
}

enum Held {
    Open(Open),
    /// With the folder's host path, if it may hold a masked entry.
    Listing(Box<Listing>, Option<String>),
    /// A folder above a mount, by its guest path.
    Bare(String),
    /// The names that the listing of such a folder has yet to give.
    BareListing(Vec<String>),
}

/// Denied and read-only paths give `PERM`, a file operation on a folder `BADF`, and a path operation
/// on a file `NOTDIR`, as in wasmtime. Nothing reaches the host's files until the commit.
pub struct Stage {
    journal: Journal,
    mounts: Arc<Mounts>,
    limits: StageLimits,
    max_tracked: u64,
    read_only: bool,
    plugin: Option<Arc<str>>,
    observer: Arc<dyn Observer>,
    /// Boxed, since a stage is handed on many times in a call.
    tree: Box<Tree>,
    handles: HashMap<Handle, Held>,
    next_handle: u64,
    denials: Vec<Denial>,
    denied_inodes: HashMap<usize, Arc<DeniedInodes>>,
    bytes_written: u64,
    /// When all that was read is known to have held together. `None` before the host is first asked.
    epoch: Option<Epoch>,
}

impl Stage {
    /// Makes no system call.
    pub fn new(
        journal: &Arc<Journal>,
        mounts: Arc<Mounts>,
        limits: StageLimits,
        read_only: bool,
        observer: Arc<dyn Observer>,
    ) -> Self {
        Self {
            journal: Journal::clone(journal),
            next_handle: mounts.points.len() as u64 + 1,
            mounts,
            limits,
            max_tracked: MAX_TRACKED,
            read_only,
            plugin: None,
            observer,
            tree: Box::new(Tree::new(journal.folder())),
            handles: HashMap::new(),
            denials: Vec::new(),
            denied_inodes: HashMap::new(),
            bytes_written: 0,
            epoch: None,
        }
    }

    /// Makes it a call of `plugin` in a run, which sees that run's unmerged work and can add to it.
    #[must_use]
    pub fn in_run(self, run: RunName, plugin: &str) -> Self {
        *self.tree.beneath() = Beneath::of(self.journal.clone(), run);
        Self { plugin: Some(plugin.into()), ..self }
    }

    /// Whether what it showed may have come from the run's unmerged work.
    pub fn saw_unmerged(&self) -> bool {
        !self.tree.beneath().roots().is_empty()
    }

    fn begin(&mut self) -> std::result::Result<(), JournalError> {
        let (epoch, any_unmerged) = self.journal.begin_reading()?;
        if any_unmerged {
            self.tree.beneath().renew()?;
        }
        self.epoch = Some(epoch);
        Ok(())
    }

    /// Each mount, in order; then, unless it is mounted, a bare `/`, so that
    /// attempts outside the mounts are seen. The handles are the same each time, and never close.
    pub fn preopens(&self) -> Vec<(Handle, String)> {
        let mut guests: Vec<&str> =
            self.mounts.points.iter().map(|point| point.guest.as_str()).collect();
        if !guests.contains(&"/") {
            guests.push("/");
        }
        (0..).map(Handle).zip(guests.into_iter().map(str::to_owned)).collect()
    }

    fn is_preopen(&self, handle: Handle) -> bool {
        handle.0 <= self.mounts.points.len() as u64
    }

    fn opened(&mut self, handle: Handle) -> Result<Open> {
        if let Some(Held::Open(open)) = self.handles.get(&handle) {
            return Ok(open.clone());
        }
        let mount = usize::try_from(handle.0).map_err(|_| Errno::BADF)?;
        if self.epoch.is_none() {
            self.begin().map_err(|error| FsError::Host(std::io::Error::other(error)))?;
        }
        let point = self.mounts.points.get(mount).ok_or(Errno::BADF)?;
        let node = self.tree.mount(&point.host)?;
        Ok(Open { node, mount, read: true, write: false, bar: None, announced: false })
    }

    fn check_room_for_handle(&self) -> Result<()> {
        if self.handles.len() as u64 >= self.limits.handles {
            return Err(Limit::Handles(self.limits.handles).into());
        }
        Ok(())
    }

    fn hold(&mut self, held: Held) -> Result<Handle> {
        self.check_room_for_handle()?;
        let handle = Handle(self.next_handle);
        self.next_handle += 1;
        self.handles.insert(handle, held);
        Ok(handle)
    }

    fn check_limits(&self) -> std::result::Result<(), Limit> {
        (self.tree.changed <= self.limits.files).ok_or(Limit::Files(self.limits.files))?;
        (self.tree.tracked <= self.max_tracked).ok_or(Limit::Tracked(MAX_TRACKED))
    }

    /// Another handle on the same thing, for a stream that may outlive its descriptor.
    pub fn duplicate(&mut self, handle: Handle) -> Result<Handle> {
        if self.is_preopen(handle) {
            return Ok(handle);
        }
        let held = match self.bare(handle) {
            Some(folder) => Held::Bare(folder.to_owned()),
            None => Held::Open(self.opened(handle)?),
        };
        self.hold(held)
    }

    pub fn close(&mut self, handle: Handle) {
        self.handles.remove(&handle);
    }

    pub fn kind(&self, handle: Handle) -> Result<FileKind> {
        match self.handles.get(&handle) {
            Some(Held::Open(open)) => Ok(self.tree.nodes[open.node].kind()),
            Some(Held::Bare(_)) => Ok(FileKind::Directory),
            _ if self.is_preopen(handle) => Ok(FileKind::Directory),
            _ => Err(Errno::BADF.into()),
        }
    }

    pub fn access(&self, handle: Handle) -> Result<Access> {
        let is_folder = self.kind(handle)? == FileKind::Directory;
        let (mount, read, write) = match self.handles.get(&handle) {
            Some(Held::Open(open)) => (open.mount, open.read, open.write),
            _ => (handle.0 as usize, true, false),
        };
        Ok(Access { read, write, mutate_directory: is_folder && self.is_writable(mount) })
    }

    pub fn is_same_object(&mut self, one: Handle, other: Handle) -> Result<bool> {
        if self.bare(one).or(self.bare(other)).is_some() {
            return Ok(self.bare(one) == self.bare(other));
        }
        Ok(self.opened(one)?.node == self.opened(other)?.node)
    }

    /// Only checks the handle: the commit makes everything durable.
    pub fn sync(&self, handle: Handle) -> Result<()> {
        self.kind(handle).map(drop)
    }

    /// The first attempts that were refused, without repeats.
    pub fn denials(&self) -> &[Denial] {
        &self.denials
    }

    /// Fails with a conflict if what the call has read may hold part of another call's commit. Call
    /// it before anything that the call made of its reads leaves: a request, or a failure's message.
    /// It may wait up to two seconds for a commit in progress.
    pub fn validate(&mut self) -> std::result::Result<(), CommitError> {
        if let Some(epoch) = self.epoch {
            self.epoch =
                Some(self.journal.confirm_reads(&self.tree, &self.mounts.points, epoch)?);
        }
        Ok(())
    }

    /// Whether `finish` has nothing to do: nothing is staged, and what was read is known to hold.
    /// This never waits.
    pub fn is_clean(&self) -> bool {
        self.tree.changed == 0
            && self.tree.torn().is_none()
            && self.epoch.is_none_or(|epoch| self.journal.is_still(epoch))
    }

    /// Validates what was read, and gives what was changed.
    pub fn finish(mut self) -> std::result::Result<Changes, CommitError> {
        self.validate()?;
        match self.epoch {
            Some(epoch) if self.tree.changed > 0 => {
                self.check_limits()?;
                let points = self.mounts.points.clone();
                let mut changes = Changes::new(self.tree, points, epoch, self.bytes_written)?;
                changes.maker = Some((self.plugin.unwrap_or_default(), self.mounts));
                Ok(changes)
            }
            _ => Ok(Changes::default()),
        }
    }
}
