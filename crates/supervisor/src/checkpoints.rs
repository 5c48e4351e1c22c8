//! Reading the checkpoints that are kept outside the state folder.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use belay_ledger::audit::Checkpoint;

use crate::{Error, Result};

/// They are all held in memory. This is over a year of one a minute.
const LARGEST_FILE: u64 = 256 << 20;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The checkpoints in a file, of which there is at least one.
pub fn read_checkpoints(path: &Path) -> Result<Vec<Checkpoint>> {
    let unreadable = |cause: &dyn std::fmt::Display| {
        let problem = format!("{} cannot be read: {cause}", path.display());
        Error::invalid(problem, "give a file that `belay audit` wrote")
    };
    let too_large = || {
        Error::invalid(
            format!("{} is larger than {} MiB", path.display(), LARGEST_FILE >> 20),
            "move its older lines to other files, and verify against each in turn",
        )
    };
    let file = File::open(path).map_err(|error| unreadable(&error))?;
    if file.metadata().is_ok_and(|file| file.len() > LARGEST_FILE) {
        return Err(too_large());
    }
    // A pipe has no length to go by.
    let mut file = file.take(LARGEST_FILE + 1);
    let mut text = BufReader::new(&mut file);
    if text.fill_buf().map_err(|error| unreadable(&error))?.starts_with(BYTE_ORDER_MARK) {
        text.consume(BYTE_ORDER_MARK.len());
    }
    let read: Result<Vec<_>, _> = serde_json::Deserializer::from_reader(text).into_iter().collect();
    match read {
        _ if file.limit() == 0 => Err(too_large()),
        Ok(checkpoints) if checkpoints.is_empty() => Err(unreadable(&"it holds no checkpoint")),
        read => read.map_err(|error| unreadable(&error)),
    }
}
