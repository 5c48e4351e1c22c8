use std::collections::HashSet;
use std::time::Duration;

use belay_server::jobs::watch::{MOST_SERVED, ReadLog};
use belay_supervisor::watch::Kinds;
use jiff::Timestamp;

use crate::context::Context;
use crate::failure::{Exit, Failure, Outcome};
use crate::{input, out, render};

const FOLLOW_EVERY: Duration = Duration::from_millis(100);

/// Show the audit trail: calls, refusals, approvals, alerts and stops
///
/// With --json, each record is one line of JSON.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Only what had an effect: file changes, requests sent, charges and rollbacks
    #[arg(long)]
    effects: bool,
    /// Also each call's start, reservations and effect records, and the calls of drills
    #[arg(long, conflicts_with = "effects")]
    all: bool,
}

/// Which records to show.
#[derive(clap::Args)]
pub struct Selection {
    /// Only this agent's
    #[arg(long)]
    agent: Option<String>,
    /// Only this run's
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// Only from this time on: 10m, or 2027-01-02T15:04
    #[arg(long, value_name = "TIME", value_parser = input::time)]
    since: Option<Timestamp>,
    /// Only before this time
    #[arg(long, value_name = "TIME", value_parser = input::time)]
    until: Option<Timestamp>,
    /// How many of the latest to show
    #[arg(long, short = 'n', default_value_t = 100)]
    limit: usize,
    /// Go on showing records as they come
    #[arg(long, short)]
    follow: bool,
}

impl Selection {
    /// Prints the records, or else `none`. A ledger that cannot be read does not hide the others.
    pub fn print(self, context: &Context, kinds: Kinds, none: &str) -> Outcome {
        let Self { agent, run, since, until, limit, follow } = self;
        let mut read = ReadLog { agent, run, since, until, kinds, limit: Some(limit), after: None };
        let (backend, mut unreadable) = (context.backend(Context::state)?, HashSet::new());
        // In a fleet, the first page can reach past its cursor.
        let mut first_page = HashSet::new();
        let mut deployments = HashSet::new();
        loop {
            let log = backend.ask(read.clone())?;
            for why in log.unreadable.into_iter().filter(|why| unreadable.insert(why.clone())) {
                Failure::failed(why).warn();
            }
            if log.more && !follow {
                out::warn(format!("these are the latest {limit}; --limit shows more"));
            } else if log.more && read.after.is_some() {
                out::warn("records came faster than they could be shown, and some are left out");
            }
            deployments.extend(log.records.iter().map(|logged| logged.deployment.clone()));
            for logged in &log.records {
                let id = (logged.deployment.clone(), logged.entry.seq);
                if read.after.is_none() {
                    first_page.insert(id);
                } else if first_page.remove(&id) {
                    continue;
                }
                match context.json {
                    true => out::json_line(logged),
                    false => render::record_among(logged, deployments.len() > 1),
                }
            }
            if !follow || out::reader_is_gone() {
                if log.records.is_empty() && !context.json {
                    out::line(none);
                }
                return Ok(if unreadable.is_empty() { Exit::Done } else { Exit::Partly });
            }
            (read.limit, read.after) = (Some(MOST_SERVED), Some(log.cursor));
            std::thread::sleep(FOLLOW_EVERY);
        }
    }
}

impl Args {
    pub fn run(self, context: &Context) -> Outcome {
        let kinds = match (self.effects, self.all) {
            (true, _) => Kinds::Effects,
            (_, true) => Kinds::All,
            _ => Kinds::Main,
        };
        self.selection.print(context, kinds, "No record matches.")
    }
}
