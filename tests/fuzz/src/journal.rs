//! Recovery. The input is `FAULT | CALL | CALL ...`, where each call is a [script](crate::script).
//!
//! The fault is `crash N`, after which no write succeeds, or `record N` or `data N`, which flips a
//! bit of what the journal holds. With `reboot` after it, the machine also restarts.

use std::io;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use belay_files::{Boot, Errno, JournalError, Machine};

use crate::script;
use crate::support::{Snapshot, World, origin, run};

struct WritesLeft(AtomicI64);

impl Machine for WritesLeft {
    fn before_write(&self) -> io::Result<()> {
        if self.0.fetch_sub(1, Ordering::Relaxed) > 0 { Ok(()) } else { Err(Errno::IO.into()) }
    }
}

struct Rebooted;

impl Machine for Rebooted {
    fn boot(&self) -> io::Result<Boot> {
        Ok(Boot { id: b"the next boot".to_vec(), at: SystemTime::now() + Duration::from_secs(1) })
    }
}

fn populated() -> World {
    let world = World::quick();
    world.put("a", "alpha\n");
    world.put("b", "0123456789".repeat(7000));
    world.put("d/a", "inner\n");
    world.put("d/e/c", "deep\n");
    world.hard_link("d/a", "c");
    world.symlink("d/e", "l");
    world.chmod("a", 0o755);
    world.journal.recover().unwrap();
    world
}

/// Flips a bit in a column of the newest commit.
fn damage(world: &World, column: &str, bit: usize) -> Option<()> {
    let database = rusqlite::Connection::open(world.base.join("journal/journal.sqlite")).ok()?;
    let newest = format!("SELECT id, {column} FROM records ORDER BY id DESC");
    let (id, mut bytes): (i64, Vec<u8>) =
        database.query_row(&newest, [], |row| row.try_into()).ok()?;
    let index = (bit / 8).checked_rem(bytes.len())?;
    bytes[index] ^= 1 << (bit % 8);
    database
        .execute(&format!("UPDATE records SET {column} = ? WHERE id = ?"), (bytes, id))
        .map(drop)
        .ok()
}

pub fn check(input: &str) {
    let mut parts = input.split('|');
    let fault: Vec<&str> = parts.next().unwrap().split_ascii_whitespace().collect();
    let [kind @ ("crash" | "record" | "data"), number, ref rest @ ..] = fault[..] else { return };
    let Ok(number) = number.parse::<u16>() else { return };

    let mut world = populated();
    let mut states = vec![world.tree()];
    if kind == "crash" {
        world.run_on(WritesLeft(AtomicI64::new(number.into())));
    }
    for script in parts {
        let mut call = world.call();
        script::run(&mut call, script);
        if world.commit(call, "r").is_err() {
            break;
        }
        states.push(world.tree());
    }
    let was_cut_short = states.len() < input.split('|').count();
    let is_damaged = kind != "crash"
        && states.first() != states.last()
        && damage(&world, kind, number.into()).is_some();
    match rest {
        ["reboot"] => world.run_on(Rebooted),
        _ => world.run_on(WritesLeft(AtomicI64::new(i64::MAX))),
    }

    if let Err(error) = world.journal.recover() {
        assert!(is_damaged && matches!(error, JournalError::Unrecoverable { .. }), "{error}");
    }
    assert_eq!(Some(&world.tree()), states.last(), "recovery left part of a commit");
    let plan = world.journal.plan_rollback(&run("r"));
    let report = plan
        .ok()
        .and_then(|plan| world.lock().rollback(plan, &origin("undo"), &mut |_, _| {}).ok());
    if report.is_some_and(|report| report.is_complete()) {
        let [mut now, mut start] = [world.tree(), states[0].clone()];
        // Undoing that commit may have made a file anew, which a removed link is then no name of.
        if was_cut_short {
            now.values_mut().chain(start.values_mut()).for_each(|entry| entry.same_as.clear());
        }
        assert_eq!(now, start, "a rollback said that it was complete");
    } else {
        assert!(is_damaged, "a rollback failed with nothing in its way");
        assert_nothing_is_invented(&world.tree(), &states);
    }
}

fn assert_nothing_is_invented(tree: &Snapshot, states: &[Snapshot]) {
    for (path, entry) in tree {
        let once_was = states.iter().flat_map(Snapshot::values).any(|old| old.bytes == entry.bytes);
        assert!(once_was, "{path} holds what no call wrote");
    }
}
