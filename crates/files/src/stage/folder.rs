//! Listing folders, and changing what they hold.

use super::{
    DirEntry, Errno, FileKind, Handle, Held, Result, Stage,
    guard::Use,
    resolve::{Found, Last, check_text},
};
use crate::{
    path,
    tree::{New, Place},
};

/// The listing of a large folder takes one of the host's descriptors, or much of its memory.
const MAX_LARGE_LISTINGS: usize = 32;

impl Stage {
    /// Opens a listing, to be read with `next_entry` and closed with `close`.
    pub fn read_dir(&mut self, dir: Handle) -> Result<Handle> {
        if let Some(folder) = self.bare_at(dir, ".") {
            return self.hold(Held::BareListing(self.names_in_bare(&folder)));
        }
        let found = self.resolve(dir, ".", Last::Name, false)?;
        self.permit_found(&found, Use::Read)?;
        let folder = self.existing(&found)?;
        self.announce(found.mount, folder, true)?;
        let listing = self.tree.list(folder)?;
        let is_large =
            |held: &&Held| matches!(held, Held::Listing(listing, _) if listing.is_large());
        if listing.is_large()
            && self.handles.values().filter(is_large).count() >= MAX_LARGE_LISTINGS
        {
            return Err(Errno::MFILE.into());
        }
        let masking = self.mounts.may_hide_entries(&found.path).then_some(found.path);
        self.hold(Held::Listing(Box::new(listing), masking))
    }

    /// Gives no `.` or `..`. A name that is not UTF-8 gives `ILSEQ`, and the listing goes on.
    pub fn next_entry(&mut self, listing: Handle) -> Result<Option<DirEntry>> {
        let (listing, masking) = match self.handles.get_mut(&listing) {
            Some(Held::Listing(listing, masking)) => (listing, masking),
            Some(Held::BareListing(names)) => {
                return Ok(names.pop().map(|name| DirEntry { name, kind: FileKind::Directory }));
            }
            _ => return Err(Errno::BADF.into()),
        };
        while let Some((name, kind)) = self.tree.next_entry(listing)? {
            let name = name.into_string().map_err(|_| Errno::ILSEQ)?;
            if !masking.as_ref().is_some_and(|folder| self.mounts.hides(&path::join(folder, &name)))
            {
                return Ok(Some(DirEntry { name, kind }));
            }
        }
        Ok(None)
    }

    pub fn read_link_at(&mut self, dir: Handle, path: &str) -> Result<String> {
        if self.bare_at(dir, path).is_some() {
            return Err(Errno::INVAL.into());
        }
        let (found, node) = self.resolve_to_read(dir, path, Last::Stay, Use::Read)?;
        let target = self.tree.nodes[node].target().ok_or(Errno::INVAL)?.to_vec();
        self.announce(found.mount, node, true)?;
        if target.starts_with(b"/") {
            return Err(self.refuse_outside(
                Some(found.mount),
                self.guest_path(found.mount, &found.path),
                false,
            ));
        }
        Ok(String::from_utf8(target).map_err(|_| Errno::ILSEQ)?)
    }

    pub fn create_dir_at(&mut self, dir: Handle, path: &str) -> Result<()> {
        if self.bare_at(dir, path).is_some() {
            return Err(Errno::EXIST.into());
        }
        let found = self.resolve(dir, path, Last::Name, true)?;
        // Making each folder on the way to a mount is no attempt to write, even in a read mount.
        if found.node.is_some() && self.leads_to_mount(&self.guest_path(found.mount, &found.path)) {
            return Err(Errno::EXIST.into());
        }
        self.permit_found(&found, Use::Write)?;
        let place = found.place.filter(|_| found.node.is_none()).ok_or(Errno::EXIST)?;
        self.tree.create(&place, New::Folder, None)?;
        Ok(self.check_limits()?)
    }

    /// Resolves a name that a link is about to be given.
    fn vacancy(&mut self, found: &Found) -> Result<Place> {
        self.permit_found(found, Use::Write)?;
        if found.slash {
            self.existing(found)?;
        }
        let place = found.place.clone().filter(|_| found.node.is_none()).ok_or(Errno::EXIST)?;
        self.permit_replacing(found)?;
        Ok(place)
    }

    /// An absolute target is refused. A relative one may point anywhere, but is never followed out.
    pub fn symlink_at(&mut self, dir: Handle, target: &str, path: &str) -> Result<()> {
        let found = self.resolve(dir, path, Last::Stay, true)?;
        check_text(target)?;
        if target.starts_with('/') {
            return Err(self.refuse_outside(Some(found.mount), target.to_owned(), true));
        }
        let place = self.vacancy(&found)?;
        self.tree.create(&place, New::Symlink(target.into()), None)?;
        Ok(self.check_limits()?)
    }

    /// `follow` gives `INVAL`, as in wasmtime. Between two mounts it gives `XDEV`.
    pub fn link_at(
        &mut self,
        dir: Handle,
        path: &str,
        follow: bool,
        new_dir: Handle,
        new_path: &str,
    ) -> Result<()> {
        if follow {
            return Err(Errno::INVAL.into());
        }
        let from = self.resolve(dir, path, Last::Stay, true)?;
        self.permit_found(&from, Use::Write)?;

        let to = self.resolve(new_dir, new_path, Last::Stay, true)?;
        let node = self.existing(&from)?;
        let place = self.vacancy(&to)?;
        self.permit_kind(&from, node, true)?;
        self.permit_other_names(from.mount, node, true)?;
        if !self.share_mounts(&from, &to) {
            return Err(Errno::XDEV.into());
        }
        if self.tree.nodes[node].is_folder() {
            return Err(Errno::PERM.into());
        }
        if self.tree.nodes[node].base.is_some() {
            self.announce_new_name(from.mount, &from.path, &to.path)?;
        }
        self.tree.link(node, &place)?;
        Ok(self.check_limits()?)
    }

    pub fn remove_dir_at(&mut self, dir: Handle, path: &str) -> Result<()> {
        let found = self.resolve(dir, path, Last::Name, true)?;
        self.permit_replacing(&found)?;
        let node = self.existing(&found)?;
        if !self.tree.nodes[node].is_folder() {
            return Err(Errno::NOTDIR.into());
        }
        self.tree.remove(&found.place.ok_or(Errno::INVAL)?, node)?;
        Ok(self.check_limits()?)
    }

    pub fn unlink_at(&mut self, dir: Handle, path: &str) -> Result<()> {
        let found = self.resolve(dir, path, Last::Stay, true)?;
        self.permit_replacing(&found)?;
        let node = self.existing(&found)?;
        let place = found.place.filter(|_| !self.tree.nodes[node].is_folder());
        self.tree.remove(&place.ok_or(Errno::ISDIR)?, node)?;
        Ok(self.check_limits()?)
    }

    /// Between two mounts it gives `XDEV`.
    pub fn rename_at(
        &mut self,
        dir: Handle,
        path: &str,
        new_dir: Handle,
        new_path: &str,
    ) -> Result<()> {
        let from = self.resolve(dir, path, Last::Name, true)?;
        let to = self.resolve(new_dir, new_path, Last::Name, true)?;
        self.permit_replacing(&from)?;
        self.permit_replacing(&to)?;
        if !self.share_mounts(&from, &to) {
            return Err(Errno::XDEV.into());
        }
        let (from_place, to_place) =
            from.place.as_ref().zip(to.place.as_ref()).ok_or(Errno::BUSY)?;
        let node = self.existing(&from)?;
        let is_folder = self.tree.nodes[node].is_folder();
        let refusal = match to.node {
            _ if to.slash && !is_folder => Some(Errno::NOTDIR),
            Some(same) if same == node => return Ok(()),
            _ if path::within(&to.path, &from.path) => Some(Errno::INVAL),
            _ if path::within(&from.path, &to.path) => Some(Errno::NOTEMPTY),
            Some(other) if self.tree.nodes[other].is_folder() != is_folder => {
                Some(if is_folder { Errno::NOTDIR } else { Errno::ISDIR })
            }
            _ => None,
        };
        if let Some(refusal) = refusal {
            return Err(refusal.into());
        }
        if is_folder {
            self.permit_moving_contents(node, &from, &to)?;
        }
        if self.tree.nodes[node].base.is_some() {
            self.announce_new_name(from.mount, &from.path, &to.path)?;
        }
        self.tree.rename(from_place, to_place, node)?;
        Ok(self.check_limits()?)
    }
}
