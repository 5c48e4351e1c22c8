//! Undoing one saved step on an overlay, if its path is still as the step left it.

use std::collections::{HashMap, HashSet};

use rustix::io::Errno;

use super::{
    other_names::OtherNames,
    select::Selected,
    store::{Saved, Store},
    versions::{Succession, Versions},
};
use crate::{
    FsError,
    host::{self, Inode},
    image::{Readable, blocks},
    path,
    step::{Fingerprint, Object, Shape, Step, Times},
    tree::{New, NodeId, Place, Tree},
};

/// Why a step was not undone.
pub enum Obstacle {
    Conflict(&'static str),
    Impossible(String),
    /// The overlay itself failed, so no plan can be made.
    Fatal(std::io::Error),
}

impl From<Errno> for Obstacle {
    fn from(error: Errno) -> Self {
        match error {
            Errno::NOTEMPTY => Self::Conflict("it holds files that were added or changed since"),
            Errno::LOOP => Self::Impossible(
                "a folder on the way to it is now a link, which is not followed".to_owned(),
            ),
            _ => Self::Impossible(std::io::Error::from(error).to_string()),
        }
    }
}

impl From<FsError> for Obstacle {
    fn from(error: FsError) -> Self {
        Self::Fatal(std::io::Error::other(error))
    }
}

/// The node that was changed, or `None` if the path was already as before the step.
pub type Attempt = Result<Option<NodeId>, Obstacle>;

const CHANGED: Obstacle = Obstacle::Conflict("it has been changed since");
const GONE: Obstacle = Obstacle::Conflict("it has been deleted or moved since");
const TAKEN: Obstacle = Obstacle::Conflict("something else has been put there since");

pub struct Undoer<'a> {
    pub tree: Tree,
    pub restored: Versions,
    store: &'a Store,
    /// The removed files that have been put back.
    reborn: HashMap<Inode, NodeId>,
    other_names: OtherNames,
    /// The sizes that edits left files of several names with. An edit records no inode.
    edited_shared: HashSet<u64>,
}

impl<'a> Undoer<'a> {
    pub fn new(store: &'a Store, commits: &[Selected], other_names: OtherNames) -> Self {
        let steps = commits.iter().flat_map(|commit| &commit.record.steps);
        let edited_shared = steps.filter_map(|step| match step {
            Step::Edit { after, shared: true, .. } => Some(after.size),
            _ => None,
        });
        Self {
            tree: Tree::new(store.folder.clone()),
            restored: Versions::default(),
            store,
            reborn: HashMap::new(),
            other_names,
            edited_shared: edited_shared.collect(),
        }
    }

    /// With `held`, it only finds out whether there is nothing to undo.
    pub fn undo(
        &mut self,
        step: &Step,
        data: Option<&Saved>,
        succession: Option<&Succession>,
        held: bool,
    ) -> Attempt {
        let superseded = match (step, self.tree.find(step.path())?.1) {
            (Step::Edit { after, .. }, Some(node)) if !after.is_whole() => {
                let version = self.store.version(&self.tree, &self.restored, node);
                let version =
                    version.map_err(|error| Obstacle::Fatal(std::io::Error::other(error)))?;
                succession.is_none_or(|succession| succession.after != version)
            }
            _ => false,
        };
        let node = self.restore(step, data, held || superseded)?;
        if !matches!(step, Step::SetTimes { .. }) {
            self.restored.extend(node.zip(succession.and_then(|succession| succession.before)));
        }
        Ok(node)
    }

    fn restore(&mut self, step: &Step, data: Option<&Saved>, held: bool) -> Attempt {
        let data = || {
            data.ok_or_else(|| {
                Obstacle::Impossible("its saved copy is missing or damaged".to_owned())
            })
        };
        let free = || (!held).ok_or(CHANGED);
        let (place, node) = self.tree.find(step.path())?;
        match (step, node) {
            (Step::Create { .. } | Step::Link { .. } | Step::SetTimes { .. }, None) => Ok(None),
            (Step::Edit { .. }, None) => Err(GONE),
            (Step::Edit { before, after, .. }, Some(node)) => {
                let data = data()?;
                if !held && self.tree.shows(node, after, data)? {
                    self.tree.check_writable(node)?;
                    self.tree.write_image(node, before, data)?;
                    return Ok(Some(node));
                }
                if self.tree.shows(node, before, data)? { Ok(None) } else { Err(CHANGED) }
            }
            (Step::Create { object, .. }, Some(node)) => {
                let ours = self.tree.holds(node, object, data()?)?;
                (ours && !held).ok_or(CHANGED)?;
                self.remove(place, node)
            }
            (Step::Link { existing, .. }, Some(node)) => {
                free()?;
                match self.tree.find(existing)?.1 {
                    Some(other) if self.are_alike(node, other)? => self.remove(place, node),
                    _ => Err(Obstacle::Conflict("it is no longer another name for the same file")),
                }
            }
            (Step::Remove { object, .. }, Some(node)) => {
                if self.tree.holds(node, object, data()?)? { Ok(None) } else { Err(TAKEN) }
            }
            (Step::Remove { object, inode, shared, .. }, None) => {
                free()?;
                let node =
                    self.put_back(&vacancy(place)?, object, data()?, inode.filter(|_| *shared))?;
                self.reborn.extend(inode.map(|inode| (inode, node)));
                Ok(Some(node))
            }
            (Step::Move { from, print, .. }, _) => {
                self.move_back(place.zip(node), from, print, held)
            }
            (Step::SetTimes { before, after, .. }, Some(node)) => {
                self.reset_times(node, before, after, held)
            }
        }
    }

    /// Whether removing one loses nothing. A link that was once put back as a copy is no longer the same file.
    fn are_alike(&self, one: NodeId, other: NodeId) -> Result<bool, Errno> {
        let (Ok(first), Ok(second), false) =
            (self.tree.view(one), self.tree.view(other), one == other)
        else {
            let target = self.tree.nodes[one].target();
            return Ok(
                one == other || (target.is_some() && target == self.tree.nodes[other].target())
            );
        };
        let mut alike = first.size() == second.size();
        for block in blocks(0..first.size()) {
            alike = alike && first.read(block.clone())? == second.read(block)?;
        }
        Ok(alike)
    }

    fn remove(&mut self, place: Option<Place>, node: NodeId) -> Attempt {
        self.tree.remove(&vacancy(place)?, node)?;
        Ok(Some(node))
    }

    fn put_back(
        &mut self,
        place: &Place,
        object: &Object,
        data: &Saved,
        shared: Option<Inode>,
    ) -> Result<NodeId, Obstacle> {
        for survivor in shared.map_or_default(|inode| self.survivors(inode)) {
            if !self.tree.nodes[survivor].places.is_empty()
                && self.tree.holds(survivor, object, data)?
                && self.tree.link(survivor, place).is_ok()
            {
                return Ok(survivor);
            }
        }
        // A copy would keep an edit that was made through another name, and nothing would undo it.
        if let (Some(_), Shape::File(image)) = (shared, &object.shape)
            && self.edited_shared.contains(&image.size)
        {
            return Err(Obstacle::Conflict(
                "another name for it has been changed or deleted since",
            ));
        }
        let new = match &object.shape {
            Shape::File(_) => New::File,
            Shape::Folder => New::Folder,
            Shape::Symlink(target) => New::Symlink(target.clone()),
        };
        let node = self.tree.create(place, new, object.attributes.clone())?;
        if let Shape::File(image) = &object.shape {
            self.tree.write_image(node, image, data)?;
        }
        Ok(node)
    }

    /// The nodes that may be the file that had `inode`.
    fn survivors(&mut self, inode: Inode) -> Vec<NodeId> {
        let root = self.tree.root();
        let mut nodes = Vec::from_iter(self.reborn.get(&inode).copied());
        for path in self.other_names.get(&inode).into_iter().flatten() {
            // It may have that name on the host, or have just been moved back to it.
            for lookup in [Tree::lookup_on_host, Tree::lookup] {
                let step = |folder, name| lookup(&mut self.tree, folder, name).ok()?;
                nodes.extend(path::names(path).try_fold(root, step));
            }
        }
        nodes
    }

    fn move_back(
        &mut self,
        now: Option<(Place, NodeId)>,
        from: &str,
        print: &Fingerprint,
        held: bool,
    ) -> Attempt {
        match (now, self.tree.find(from)?) {
            (None, (_, Some(node))) if self.tree.fingerprint(node)? == *print => Ok(None),
            (None, _) => Err(GONE),
            (Some(_), (_, Some(_))) => Err(Obstacle::Conflict("its old name has been taken since")),
            (Some((_, node)), _) if held || self.tree.fingerprint(node)? != *print => Err(CHANGED),
            (Some((place, node)), (back, None)) => {
                self.tree.rename(&place, &vacancy(back)?, node)?;
                Ok(Some(node))
            }
        }
    }

    fn reset_times(&mut self, node: NodeId, before: &Times, after: &Times, held: bool) -> Attempt {
        let modified = host::Time::from(self.tree.metadata(node)?.modified);
        let times = Times {
            accessed: after.accessed.and(before.accessed),
            modified: after.modified.and(before.modified),
        };
        if held
            || times == Times::default()
            || after.modified.is_some_and(|set| set.seconds != modified.seconds)
        {
            return Ok(None);
        }
        self.tree.set_times(node, times)?;
        Ok(Some(node))
    }
}

fn vacancy(place: Option<Place>) -> Result<Place, Obstacle> {
    place.ok_or_else(|| Obstacle::Impossible("its folder no longer exists".to_owned()))
}
