//! What a journaled write must wait for, timed with no belay around it.

use std::time::Instant;

use anyhow::Result;
use rusqlite::Connection;

use crate::Bench;
use crate::measure::{Unit, median};
use crate::report::Line;

/// The ledger keeps a write's arguments, and the journal both images of its file.
const ROW_BYTES: [usize; 2] = [4 << 10, 8 << 10];

pub fn syncs(bench: &Bench) -> Result<Line> {
    let folder = tempfile::tempdir()?;
    let open = |bytes: usize| {
        let database = Connection::open(folder.path().join(bytes.to_string()))?;
        database.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE rows (body BLOB)",
        )?;
        Ok((database, vec![1u8; bytes]))
    };
    let databases = ROW_BYTES.map(open).into_iter().collect::<Result<Vec<_>>>()?;
    let mut seconds = Vec::new();
    for _ in 0..bench.size(5000, 20) {
        let began = Instant::now();
        for (database, row) in &databases {
            database.prepare_cached("INSERT INTO rows VALUES (?)")?.execute([row])?;
        }
        seconds.push(began.elapsed().as_secs_f64());
    }
    let title = "SQLite alone: a synced row of 4 KiB, then one of 8 KiB in another file";
    Ok(Line::own(title, Unit::Seconds, median(&seconds)))
}
