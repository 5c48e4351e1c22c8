//! The checks between a resolved path and its use: denials first, then the observer.

use std::sync::Arc;

use super::{Denial, DenialReason, Errno, FsError, Result, Stage, resolve::Found};
use crate::{
    FileKind,
    mounts::{Bar, Level, Pin},
    path,
    tree::NodeId,
};

const MAX_DENIALS: usize = 64;
/// The most entries that one rename looks at, which keeps it short.
const MAX_WALKED: usize = 100_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// Its metadata, which shows wherever its name does.
    Look,
    Read,
    Write,
}

impl Stage {
    pub(super) fn is_writable(&self, mount: usize) -> bool {
        !self.read_only && self.mounts.points.get(mount).is_some_and(|point| point.writable)
    }

    pub(super) fn guest_path(&self, mount: usize, host: &str) -> String {
        let own = self.mounts.points.get(mount).and_then(|point| point.guest_path(host));
        own.unwrap_or_else(|| crate::step::locate(&self.mounts.points, host).1)
    }

    pub(super) fn record(&mut self, denial: Denial) -> FsError {
        let hidden = denial.reason == DenialReason::Masked && !denial.write;
        if self.denials.len() < MAX_DENIALS && !self.denials.contains(&denial) {
            self.denials.push(denial);
        }
        if hidden { Errno::NOENT } else { Errno::PERM }.into()
    }

    pub(super) fn deny(
        &mut self,
        mount: usize,
        host: &str,
        write: bool,
        reason: DenialReason,
    ) -> FsError {
        self.record(Denial {
            path: self.guest_path(mount, host),
            write,
            reason,
            mount: Some(mount),
        })
    }

    /// Checks a use of a host path, given the denial of the way to it. Returns the denial that still holds.
    pub(super) fn permit(
        &mut self,
        mount: usize,
        host: &str,
        on_the_way: Option<Bar>,
        intent: Use,
    ) -> Result<Option<Bar>> {
        let bar = Bar::stricter(self.mounts.bar(mount, host), on_the_way);
        let folder_is_readable = || {
            self.mounts
                .bar(mount, path::split(host).0)
                .is_none_or(|bar| bar.level == Level::Unwritable)
        };
        let reason = match (&bar, intent) {
            (_, Use::Write) if !self.is_writable(mount) => DenialReason::ReadOnly,
            (None, _) | (Some(Bar { level: Level::Unwritable, .. }), Use::Look | Use::Read) => {
                return Ok(bar);
            }
            (Some(Bar { level: Level::Unreadable, .. }), Use::Look) if folder_is_readable() => {
                return Ok(bar);
            }
            (Some(bar), _) => bar.reason.clone(),
        };
        Err(self.deny(mount, host, intent == Use::Write, reason))
    }

    pub(super) fn permit_found(&mut self, found: &Found, intent: Use) -> Result<Option<Bar>> {
        self.permit(found.mount, &found.path, found.bar.clone(), intent)
    }

    /// Checks that a name may be emptied, or given to something else.
    pub(super) fn permit_replacing(&mut self, found: &Found) -> Result<()> {
        self.permit_found(found, Use::Write)?;
        if let Some(node) = found.node {
            self.permit_kind(found, node, true)?;
        }
        match self.mounts.pin(&found.path).filter(|_| found.place.is_some()) {
            Some(Pin::Mask) => Err(self.deny(found.mount, &found.path, true, DenialReason::Masked)),
            Some(Pin::Mount) => Err(Errno::BUSY.into()),
            None => Ok(()),
        }
    }

    /// A FIFO or device could block, or act at once; and a removed one could not be put back.
    pub(super) fn permit_kind(&mut self, found: &Found, node: NodeId, write: bool) -> Result<()> {
        match self.tree.nodes[node].kind() {
            FileKind::File | FileKind::Directory | FileKind::Symlink => Ok(()),
            _ => Err(self.deny(found.mount, &found.path, write, DenialReason::Special)),
        }
    }

    /// Checks a use of a file against the denials of its other names.
    pub(super) fn permit_other_names(
        &mut self,
        mount: usize,
        node: NodeId,
        write: bool,
    ) -> Result<()> {
        self.permit_old_name(mount, node, write)?;
        let node = &self.tree.nodes[node];
        let Some((base, stat)) = node.base.as_ref().zip(node.base_stat()) else { return Ok(()) };
        if stat.links <= 1 || node.is_folder() {
            return Ok(());
        }
        let known = self.denied_inodes.get(&mount).filter(|known| known.follows(stat));
        let search = known.map_or_else(|| self.mounts.denied_inodes(mount, stat), Arc::clone);
        let level = search.level(stat.inode);
        self.denied_inodes.insert(mount, search);
        if level.is_some_and(|level| write || level > Level::Unwritable) {
            let path = base.path.to_string();
            return Err(self.deny(mount, &path, write, DenialReason::HardLink));
        }
        Ok(())
    }

    /// What a run has moved is still at its old path on the host, where it may since have been denied.
    fn permit_old_name(&mut self, mount: usize, node: NodeId, write: bool) -> Result<()> {
        let Some(base) = &self.tree.nodes[node].base else { return Ok(()) };
        let old = self.tree.beneath().moved_from(&base.path)?;
        let point = self.mounts.points.get(mount);
        match old.filter(|old| point.is_some_and(|point| path::within(old, &point.host))) {
            Some(old) => {
                self.permit(mount, &old, None, if write { Use::Write } else { Use::Read }).map(drop)
            }
            None => Ok(()),
        }
    }

    /// Refuses to move a folder if that would change what is denied of anything in it, and tells
    /// the observer of each such thing.
    pub(super) fn permit_moving_contents(
        &mut self,
        folder: NodeId,
        from: &Found,
        to: &Found,
    ) -> Result<()> {
        if !self.observer.watches_names() && !self.mounts.denials_depend_on(&from.path, &to.path) {
            return Ok(());
        }
        let mut pending = vec![(folder, String::new())];
        let mut walked = 0;
        while let Some((folder, relative)) = pending.pop() {
            let mut listing = self.tree.list(folder)?;
            while let Some((name, kind)) = self.tree.next_entry(&mut listing)? {
                let relative = format!("{relative}/{}", name.to_string_lossy());
                walked += 1 + relative.len() / 256;
                if walked > MAX_WALKED {
                    // Callers answer this by moving the entries one by one.
                    return Err(Errno::XDEV.into());
                }
                let [old, new] = [from, to].map(|end| format!("{}{relative}", end.path));
                let bars =
                    [&old, &new].map(|path| Some((path, self.mounts.bar(from.mount, path)?)));
                let [old_level, new_level] =
                    bars.each_ref().map(|it| it.as_ref().map(|it| it.1.level));
                if old_level != new_level
                    && let Some((path, bar)) = bars.into_iter().flatten().next()
                {
                    return Err(self.deny(from.mount, path, true, bar.reason));
                }
                self.announce_new_name(from.mount, &old, &new)?;
                if kind == FileKind::Directory {
                    let inner = self.tree.lookup(folder, name.to_str().ok_or(Errno::ILSEQ)?)?;
                    pending.extend(inner.map(|inner| (inner, relative)));
                }
            }
        }
        Ok(())
    }

    /// The guest paths of a host path: in the mount that was used, and in each that lies inside it.
    fn guest_paths(&self, mount: usize, host: &str) -> impl Iterator<Item = (usize, String)> {
        let own = self.mounts.points.get(mount).filter(|own| path::within(host, &own.host));
        let depth = own.map_or(0, |own| own.host.len());
        let points = self.mounts.points.iter().enumerate();
        points
            .filter(move |(index, point)| *index == mount || point.host.len() > depth)
            .filter_map(|(index, point)| Some((index, point.guest_path(host)?)))
    }

    /// A mount inside another can have its own trust and privacy, which no move may shed.
    pub(super) fn share_mounts(&self, one: &Found, other: &Found) -> bool {
        let [first, second] =
            [one, other].map(|it| self.guest_paths(it.mount, &it.path).map(|(mount, _)| mount));
        one.mount == other.mount && first.eq(second)
    }

    pub(super) fn announce_path(&self, mount: usize, host: &str, content: bool) -> Result<()> {
        self.guest_paths(mount, host)
            .try_for_each(|(mount, guest)| Ok(self.observer.reads(mount, &guest, content)?))
    }

    pub(super) fn announce_new_name(&mut self, mount: usize, from: &str, to: &str) -> Result<()> {
        if !self.observer.watches_names() {
            return Ok(());
        }
        // The observer keeps both paths.
        self.tree.tracked += 1 + (from.len() + to.len()) as u64 / 256;
        self.check_limits()?;
        let to = crate::step::locate(&self.mounts.points, to).1;
        self.guest_paths(mount, from)
            .try_for_each(|(mount, from)| Ok(self.observer.renames(mount, &from, &to)?))
    }

    /// Tells the observer, unless the guest could only learn what it wrote itself.
    pub(super) fn announce(&self, mount: usize, node: NodeId, content: bool) -> Result<()> {
        let node = &self.tree.nodes[node];
        let rewritten = node.is_edited() && node.content().is_some_and(|content| content.keep == 0);
        match &node.base {
            Some(base) if !rewritten => self.announce_path(mount, &base.path, content),
            _ => Ok(()),
        }
    }
}
