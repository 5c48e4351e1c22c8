use std::path::PathBuf;

use belay_server::jobs::stop::{Rollback, RolledBack};
use belay_supervisor::text::counted;
use belay_supervisor::{Amends, PathOutcome, PathReport, RollbackReport, SentCall, Work};
use jiff::Timestamp;

use crate::context::Context;
use crate::failure::{Exit, Outcome};
use crate::input::{self, Confirm};
use crate::out::{self, DIM, GOOD, PLAIN, REMOVED, WARN};
use crate::remote::Backend;
use crate::render;

/// Restored and removed paths past this many are only counted. Every other path is listed.
const RESTORED_LISTED: usize = 40;

/// Take back file changes, and list what cannot be taken back
///
/// It never overwrites later work, can be repeated, and can itself be rolled back. It exits 5 when
/// something is left.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    whose: Whose,
    /// Only what was done from this time on: 10m, or 2027-01-02T15:04
    #[arg(long, value_name = "TIME", value_parser = input::time)]
    since: Option<Timestamp>,
    /// Only this file or folder, and no requests
    #[arg(long)]
    path: Vec<PathBuf>,
    /// Also run each call's undo tool, once, newest first. This sends requests
    #[arg(long, conflicts_with = "path")]
    compensate: bool,
    /// Show what would happen, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    confirm: Confirm,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Whose {
    /// All that a run did
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// One call, or an earlier rollback
    #[arg(long, value_name = "ID")]
    call: Option<String>,
    /// All that an agent did
    #[arg(long)]
    agent: Option<String>,
}

/// A relative path means what it names from here if that lies in a folder that exists, and
/// otherwise what it names from the mount. A server's files are not here.
pub fn resolved(context: &Context, paths: Vec<PathBuf>) -> Vec<PathBuf> {
    if context.remote.server.is_some() {
        return paths;
    }
    let from_here = |path: &PathBuf| match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => {
            Some(PathBuf::from(".").join(parent).canonicalize().ok()?.join(name))
        }
        _ => path.canonicalize().ok(),
    };
    let both = |path: PathBuf| match from_here(&path) {
        Some(here) if here.symlink_metadata().is_ok() => vec![here],
        here => here.into_iter().chain([path]).collect(),
    };
    paths.into_iter().flat_map(both).collect()
}

fn path_row(path: &PathReport, done: bool) -> Vec<(anstyle::Style, String)> {
    let word = match path.outcome {
        PathOutcome::Restored => (GOOD, if done { "restored" } else { "to restore" }),
        PathOutcome::Removed => (GOOD, if done { "removed" } else { "to remove" }),
        PathOutcome::AlreadyRestored => (DIM, "as it was"),
        PathOutcome::Conflict => (WARN, "conflict"),
        PathOutcome::Impossible => (REMOVED, "impossible"),
    };
    let saved =
        path.saved.as_ref().map_or_default(|copy| format!("; its earlier content is in {copy}"));
    vec![
        (word.0, word.1.to_owned()),
        (
            PLAIN,
            path.node
                .as_ref()
                .map_or_else(|| path.path.clone(), |node| format!("{node}:{}", path.path)),
        ),
        (DIM, format!("{}{saved}", path.reason.as_deref().unwrap_or_default())),
    ]
}

fn request_rows(
    call: &SentCall,
    compensating: bool,
) -> impl Iterator<Item = Vec<(anstyle::Style, String)>> {
    let undo = call.undo.as_ref().map_or_default(|undo| {
        format!("{} {}", undo.tool, undo.args.as_ref().map_or_default(render::brief))
    });
    let (style, word, why) = match &call.amends {
        _ if compensating && call.due().is_some() => {
            (GOOD, "to compensate", format!("with {undo}"))
        }
        Amends::Possible => (WARN, "sent", format!("--compensate would run {undo}")),
        Amends::Compensated { by } => (GOOD, "compensated", format!("by {by}")),
        Amends::Failed { why } => (REMOVED, "failed", why.clone()),
        Amends::Unknown { why } => (REMOVED, "unknown", why.clone()),
        Amends::Irreversible => {
            (REMOVED, "irreversible", format!("{} has no undo tool", call.tool))
        }
    };
    call.requests.iter().map(move |request| {
        vec![
            (style, word.to_owned()),
            (PLAIN, format!("{} {}", call.call, render::sent(request))),
            (DIM, why.clone()),
        ]
    })
}

fn print_rows(report: &RollbackReport, done: bool, compensating: bool) {
    let (fine, troubled): (Vec<_>, Vec<_>) =
        report.paths.iter().partition(|path| path.outcome.is_fine());
    let more = fine.len().checked_sub(RESTORED_LISTED + 1).map(|more| {
        vec![(DIM, String::new()), (DIM, format!("and {} more; --json lists them all", more + 1))]
    });
    let paths = fine
        .iter()
        .take(RESTORED_LISTED)
        .map(|path| path_row(path, done))
        .chain(more)
        .chain(troubled.iter().map(|path| path_row(path, done)));
    out::table(
        "  ",
        paths.chain(report.requests.iter().flat_map(|call| request_rows(call, compensating))),
    );
}

fn print_summary(context: &Context, report: &RollbackReport) {
    let paths = |outcome| report.paths.iter().filter(|path| path.outcome == outcome).count();
    let compensated = report
        .requests
        .iter()
        .filter(|call| matches!(call.amends, Amends::Compensated { .. }))
        .count();
    let left = [
        (paths(PathOutcome::AlreadyRestored), "were as they had been"),
        (paths(PathOutcome::Conflict), "in conflict and left alone"),
        (paths(PathOutcome::Impossible), "impossible"),
        (compensated, "compensated"),
        (report.requests.len() - compensated, "sent and not taken back"),
    ];
    let left: String = left
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, what)| format!(", {count} {what}"))
        .collect();
    let [restore, and_remove, remove] = match report.dry_run {
        true => ["A dry run: would restore", "and remove", "A dry run: would remove"],
        false => ["Restored", "and removed", "Removed"],
    };
    let done = match (paths(PathOutcome::Restored), paths(PathOutcome::Removed)) {
        (restored, 0) => format!("{restore} {}", counted(restored, "path")),
        (0, removed) => format!("{remove} {}", counted(removed, "path")),
        (restored, removed) => {
            format!("{restore} {} {and_remove} {removed}", counted(restored, "path"))
        }
    };
    out::heading(format!("{done}{left}."));
    for node in &report.waiting {
        out::parts(&[
            (WARN, "  waiting  "),
            (
                PLAIN,
                &format!("{node} is down; it carries out its part of a rollback when it is back"),
            ),
        ]);
    }
    for id in report.id.iter().chain(&report.elsewhere) {
        out::next_steps(&[(
            "to take this rollback back",
            context.command(format!("rollback --call {id}")),
        )]);
    }
    for work in &report.unmerged {
        render::unmerged(context, "Left unmerged, since it has changed no file: ", work);
    }
}

/// Shows a rollback, confirms it and carries it out. Prints nothing for --json.
pub fn roll_back(
    context: &Context,
    mut backend: Backend<'_>,
    mut job: Rollback,
    confirm: Confirm,
) -> Outcome<RollbackReport> {
    let mut asked = false;
    if !confirm.yes && !job.dry_run {
        let RolledBack { report, plan, compensating } =
            backend.ask(Rollback { dry_run: true, ..job.clone() })?;
        asked = compensating
            || !report.waiting.is_empty()
            || report.paths.iter().any(|it| it.outcome.is_change());
        if asked {
            if !context.json || input::can_ask() {
                print_rows(&report, false, compensating);
            }
            confirm.require(&format!("Roll back {}?", job.work))?;
        }
        job.plan = Some(plan);
    }
    // It draws only on a terminal, and only once the rollback has taken a moment.
    let (bar, start) = (indicatif::ProgressBar::no_length(), std::time::Instant::now());
    if let Backend::Local(desk) = &mut backend {
        let bar = bar.clone();
        desk.progress = Box::new(move |done, total| {
            if start.elapsed().as_millis() > 200 {
                bar.set_length(total);
                bar.set_position(done);
            }
        });
    }
    let RolledBack { report, compensating, .. } = backend.ask(job)?;
    bar.finish_and_clear();
    if !context.json && (!asked || !report.is_complete() || compensating) {
        print_rows(&report, !report.dry_run, compensating && report.dry_run);
    }
    if !context.json {
        print_summary(context, &report);
    }
    Ok(report)
}

impl Args {
    pub fn run(self, context: &Context) -> Outcome {
        let Whose { run, call, agent } = self.whose;
        let work = call
            .map(Work::Call)
            .or(agent.map(Work::Agent))
            .unwrap_or_else(|| Work::Runs(Vec::from_iter(run)));
        let Self { since, compensate, dry_run, .. } = self;
        let paths = resolved(context, self.path);
        let job = Rollback { since, paths, compensate, dry_run, ..Rollback::of(work) };
        let report = roll_back(context, context.backend(Context::state)?, job, self.confirm)?;
        if context.json {
            out::json(&report);
        }
        Ok(if report.is_complete() || self.dry_run { Exit::Done } else { Exit::Partly })
    }
}
