//! Reading and writing the bytes of the overlay's files.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::BuildHasher,
    ops::Range,
};

use rustix::{
    fs::Access,
    io::{Errno, Result},
};

use super::{
    NodeId, Tree,
    content::{Content, Piece},
    node::Body,
};
use crate::{
    FsError, host,
    image::{BLOCK, Readable, Span, merged, window},
    journal::{Beneath, Opened},
    step::SET_ID,
};

/// However many files a call has open, this many descriptors serve them.
const OPEN_FILES: usize = 8;
/// Below the largest file of the common filesystems, so that the guest hears of it and not the commit.
const MAX_FILE_SIZE: u64 = 1 << 43;

#[derive(Default)]
pub struct Reader {
    pub host: Beneath,
    files: VecDeque<(NodeId, Opened)>,
    /// The hash of each block read from a file whose timestamps cannot be trusted.
    pub hashes: BTreeMap<(NodeId, u64), u64>,
    /// A path that was found to have changed while it was in use.
    pub torn: Option<String>,
    /// A folder that gave two different listings.
    pub unsteady: Option<String>,
}

impl Reader {
    pub fn failed(&mut self, path: &str, error: Errno) -> Errno {
        if host::is_gone(error) || error == Errno::INVAL {
            self.torn.get_or_insert_with(|| path.to_owned());
        }
        error
    }
}

/// A file's bytes: as staged, or as the host has them.
pub struct View<'a> {
    tree: &'a Tree,
    node: NodeId,
    content: &'a Content,
}

impl Readable for View<'_> {
    fn size(&self) -> u64 {
        self.content.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.fill(0);
        for piece in self.content.pieces(offset..offset + buffer.len() as u64) {
            match piece {
                Piece::Written(span) => {
                    self.tree.arena.read_at(span.at, window(buffer, offset, span.range())?)?
                }
                Piece::Host(range) => self.tree.read_and_remember(
                    self.node,
                    range.start,
                    window(buffer, offset, range)?,
                )?,
            }
        }
        Ok(())
    }

    fn filled(&self, range: Range<u64>) -> Result<Vec<Range<u64>>> {
        let mut filled = Vec::new();
        for piece in self.content.pieces(range) {
            match piece {
                Piece::Written(span) => filled.push(span.range()),
                Piece::Host(range) => filled.extend(self.tree.filled_on_host(self.node, range)?),
            }
        }
        Ok(merged(filled))
    }
}

impl Tree {
    pub fn view(&self, node: NodeId) -> Result<View<'_>> {
        Ok(self.view_of(node, self.nodes[node].content().ok_or(Errno::BADF)?))
    }

    pub(super) fn view_of<'a>(&'a self, node: NodeId, content: &'a Content) -> View<'a> {
        View { tree: self, node, content }
    }

    pub(super) fn with_file<T>(
        &self,
        node: NodeId,
        work: impl FnOnce(&Opened) -> Result<T>,
    ) -> Result<T> {
        let base = self.nodes[node].base.as_ref().ok_or(Errno::BADF)?;
        let reader = &mut *self.reader.lock();
        let cached = reader.files.iter().position(|(id, _)| *id == node);
        let file = match cached.and_then(|index| reader.files.remove(index)) {
            Some((_, file)) => Ok(file),
            None => reader.host.open(&base.path),
        };
        let worked = file.and_then(|file| {
            if base.stat.is_none_or(|stat| stat.inode != file.stat.inode) {
                return Err(Errno::STALE);
            }
            let worked = work(&file);
            reader.files.truncate(OPEN_FILES - 1);
            reader.files.push_front((node, file));
            worked
        });
        worked.map_err(|error| reader.failed(&base.path, error))
    }

    pub(super) fn filled_on_host(
        &self,
        node: NodeId,
        range: Range<u64>,
    ) -> Result<Vec<Range<u64>>> {
        match self.nodes[node].base_stat() {
            Some(stat) if stat.sparse => self.with_file(node, |file| file.filled(range)),
            _ => Ok(Vec::from_iter([range])),
        }
    }

    fn block_range(&self, node: NodeId, block: u64) -> Range<u64> {
        let size = self.nodes[node].base_stat().map_or(0, |stat| stat.size);
        block * BLOCK..size.min((block + 1) * BLOCK)
    }

    pub(super) fn hash_block(&self, node: NodeId, block: u64) -> Result<u64> {
        let bytes = self.with_file(node, |file| file.read(self.block_range(node, block)))?;
        Ok(self.hasher.hash_one(bytes.as_slice()))
    }

    /// Whether timestamps alone might miss a change to the file.
    fn is_racy(&self, node: NodeId) -> bool {
        self.nodes[node].base.as_ref().is_some_and(|base| base.racy)
    }

    /// Remembers what the blocks in `range` hold, if the file is racy.
    pub(super) fn remember(&self, node: NodeId, range: Range<u64>) -> Result<()> {
        if self.is_racy(node) {
            for block in range.start / BLOCK..range.end.div_ceil(BLOCK) {
                if !self.reader.lock().hashes.contains_key(&(node, block)) {
                    let hash = self.hash_block(node, block)?;
                    self.reader.lock().hashes.insert((node, block), hash);
                }
            }
        }
        Ok(())
    }

    fn read_and_remember(&self, node: NodeId, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let (range, block) = (offset..offset + buffer.len() as u64, offset / BLOCK);
        if self.is_racy(node) && range == self.block_range(node, block) {
            self.with_file(node, |file| file.read_at(offset, buffer))?;
            let hashes = &mut self.reader.lock().hashes;
            hashes.entry((node, block)).or_insert_with(|| self.hasher.hash_one(&*buffer));
            return Ok(());
        }
        // Hashing first means that any change that the read could see also shows in validation.
        self.remember(node, range)?;
        self.with_file(node, |file| file.read_at(offset, buffer))
    }

    /// Fails if the host would not let the file be read.
    pub fn check_readable(&self, node: NodeId) -> Result<()> {
        match (&self.nodes[node].base, self.nodes[node].content()) {
            (Some(_), Some(_)) => self.with_file(node, |_| Ok(())),
            _ => Ok(()),
        }
    }

    /// Fails if the file could not be saved and then edited with its mode intact.
    pub fn check_writable(&mut self, node: NodeId) -> Result<()> {
        if self.nodes[node].base_stat().is_some_and(|stat| stat.mode & SET_ID != 0) {
            return Err(Errno::PERM);
        }
        self.check_access(node, Access::READ_OK | Access::WRITE_OK)
    }

    fn edit(&mut self, node: NodeId, change: impl FnOnce(&mut Content)) -> Result<()> {
        let Body::File(content) = &mut self.nodes[node].body else { return Err(Errno::BADF) };
        let spans = content.span_count();
        change(content);
        self.tracked = (self.tracked + content.span_count() as u64).saturating_sub(spans as u64);
        if self.nodes[node].links > 0 {
            self.count(node);
        }
        self.touch(node);
        Ok(())
    }

    pub fn write(
        &mut self,
        node: NodeId,
        offset: u64,
        bytes: &[u8],
    ) -> std::result::Result<(), FsError> {
        let len = bytes.len() as u64;
        if len == 0 {
            return Ok(());
        }
        check_size(offset.saturating_add(len))?;
        let at = self.arena.push(bytes).map_err(FsError::Host)?;
        Ok(self.edit(node, |content| content.write(Span { offset, len, at }))?)
    }

    pub fn resize(&mut self, node: NodeId, size: u64) -> Result<()> {
        check_size(size)?;
        self.edit(node, |content| content.resize(size))
    }
}

fn check_size(size: u64) -> Result<()> {
    (size <= MAX_FILE_SIZE).ok_or(Errno::FBIG)
}
