//! Telling cheaply whether a file has changed since it was read.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;

/// Two changes this close together can share a timestamp, where the kernel keeps coarse ones.
const COARSE_TICK: Duration = Duration::from_millis(20);

type Identity = (u64, u64, u64, Duration);

fn identity(path: &Path) -> Option<Identity> {
    let file = std::fs::metadata(path).ok()?;
    let changed = Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec().try_into().ok()?);
    Some((file.dev(), file.ino(), file.len(), changed))
}

/// What a file looked like when it was read.
#[derive(Debug, Clone)]
pub(crate) struct Stamp {
    path: PathBuf,
    identity: Option<Identity>,
    /// It changed so close to the reading that a stamp proves nothing.
    doubtful: bool,
    /// The start of the last look that found it unchanged.
    confirmed: Arc<Mutex<Option<Instant>>>,
}

impl Stamp {
    /// Stamps a file whose reading began, or will begin, at `read_from`.
    pub fn new(path: PathBuf, read_from: SystemTime) -> Self {
        let identity = identity(&path);
        let since_epoch = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default();
        let reading =
            since_epoch(read_from).saturating_sub(COARSE_TICK)..=since_epoch(SystemTime::now());
        let doubtful = identity.is_some_and(|(.., changed)| reading.contains(&changed));
        Self { path, identity, doubtful, confirmed: Arc::default() }
    }

    /// Whether it was unchanged at some moment after `asked`. So calls that arrive together share
    /// one look.
    pub fn is_current(&self, asked: Instant) -> bool {
        if *self.confirmed.lock() > Some(asked) {
            return true;
        }
        let looked = Instant::now();
        let is_current = !self.doubtful && identity(&self.path) == self.identity;
        *self.confirmed.lock() = is_current.then_some(looked);
        is_current
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_look_answers_only_for_those_who_asked_before_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let stamp = Stamp::new(file.path().into(), SystemTime::now() + Duration::from_secs(1));
        let early = Instant::now() - Duration::from_millis(1);
        assert!(stamp.is_current(early));
        std::fs::write(file.path(), "changed").unwrap();
        assert!(stamp.is_current(early));
        assert!(!stamp.is_current(Instant::now()));
    }
}
