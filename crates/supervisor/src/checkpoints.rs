//! Reading the checkpoints that are kept outside the state folder.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use belay_ledger::audit::Checkpoint;

use crate::{Error, Result};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The checkpoints in a file, of which there is at least one. The file has no limit, since belay
/// itself adds to it for ever, and its checkpoints take less memory than their text.
pub fn read_checkpoints(path: &Path) -> Result<Vec<Checkpoint>> {
    let unreadable = |cause: &dyn std::fmt::Display| {
        let problem = format!("{} cannot be read: {cause}", path.display());
        Error::invalid(problem, "give a file that `belay audit` wrote")
    };
    let mut text = BufReader::new(File::open(path).map_err(|error| unreadable(&error))?);
    if text.fill_buf().map_err(|error| unreadable(&error))?.starts_with(BYTE_ORDER_MARK) {
        text.consume(BYTE_ORDER_MARK.len());
    }
    let read: Result<Vec<_>, _> = serde_json::Deserializer::from_reader(text).into_iter().collect();
    match read {
        Ok(checkpoints) if checkpoints.is_empty() => Err(unreadable(&"it holds no checkpoint")),
        read => read.map_err(|error| unreadable(&error)),
    }
}
