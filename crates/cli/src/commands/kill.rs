use std::collections::BTreeMap;

use belay_server::jobs::stop::{self, Kill, Rollback, Stopped, scope_name, scope_pattern};
use belay_supervisor::text::counted;
use belay_supervisor::{Killed, Stop, Work, describe};
use serde_json::json;

use super::rollback;
use crate::context::Context;
use crate::failure::{Exit, Failure, Outcome};
use crate::input::Confirm;
use crate::out::{self, BAD, BOLD, PLAIN};
use crate::render;

const LISTED: usize = 20;

/// Stop everything now, or one agent, tool or run, until a person resumes it
///
/// It never asks, and needs no config. When it exits 0, nothing in its scope runs, commits or sends.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
    /// Then undo the file changes of the runs that were stopped. This needs a scope
    #[arg(long)]
    rollback: bool,
    /// With --rollback, also run the undo tools of the requests that those runs sent
    #[arg(long, requires = "rollback")]
    compensate: bool,
    /// Also revoke the tokens in the scope, so that resuming does not let them back in
    #[arg(long)]
    revoke: bool,
    /// Why, for the record
    #[arg(long)]
    reason: Option<String>,
    #[command(flatten)]
    confirm: Confirm,
}

/// What to stop or resume. With none of these, everything in the state folder.
#[derive(clap::Args)]
#[group(multiple = false)]
pub struct Scope {
    /// Only this agent
    #[arg(long, value_parser = scope_name)]
    agent: Option<String>,
    /// Only this tool, for every agent. A pattern such as 'files_*' covers a whole plugin
    #[arg(long, value_parser = scope_pattern)]
    tool: Option<String>,
    /// Only this run
    #[arg(long, value_name = "ID", value_parser = scope_name)]
    run: Option<String>,
}

impl From<Scope> for stop::Scope {
    fn from(Scope { agent, tool, run }: Scope) -> Self {
        Self { agent, tool, run }
    }
}

fn print(context: &Context, killed: &Killed, revoked: Option<usize>) {
    let (reached, what) = (&killed.reached, describe(&killed.scope));
    match killed.failures.is_empty() {
        true if killed.unknown_name => {
            out::parts(&[(BAD, &format!("Set a stop on {what}, but no ledger knows that name."))]);
        }
        true => out::parts(&[
            (BOLD, &format!("Stopped {what}")),
            (
                PLAIN,
                &format!(
                    " in {}. It stays stopped until a person resumes it.",
                    render::microseconds(killed.microseconds)
                ),
            ),
        ]),
        false => out::parts(&[(BAD, &format!("The stop of {what} is NOT complete."))]),
    }
    let processes = counted(reached.acknowledged + reached.ended.len(), "live process");
    out::line(format!(
        "  Cut off {} in {processes}, and voided {}.",
        counted(reached.calls.len(), "call"),
        counted(killed.approvals_voided, "approval")
    ));
    revoked.inspect(|count| out::line(format!("  Revoked {}.", counted(*count, "token"))));
    reached
        .ended
        .iter()
        .for_each(|pid| out::line(format!("  Process {pid} did not answer, and was ended.")));
    killed.lapsed.iter().for_each(|node| {
        out::line(format!("  A process on {node} did not answer, and its lease has run out."))
    });
    let cut_off = reached.calls.iter().take(LISTED);
    out::table(
        "    ",
        cut_off.map(|call| {
            [&call.call, &call.agent, &call.tool].map(|cell| (PLAIN, cell.to_string())).into()
        }),
    );
    if !killed.runs.is_empty() {
        out::blank();
        out::heading(format!("What {} did", counted(killed.runs.len(), "open run")));
        render::runs("  ", killed.runs.get(..LISTED).unwrap_or(&killed.runs));
    }
    out::blank();
    out::heading("Next");
    let mut steps = vec![("see what happened", context.command("log --effects"))];
    for run in killed
        .runs
        .iter()
        .filter(|run| run.files_changed > 0 || run.requests_sent > 0)
        .take(LISTED / 4)
    {
        let context = context.within(&run.deployment);
        let compensate = if run.requests_sent > 0 { " --compensate" } else { "" };
        if run.files_changed > 0 {
            steps.push(("see a run's changes", context.command(format!("diff {}", run.id))));
        }
        steps.push((
            "take them back",
            context.command(format!("rollback --run {}{compensate}", run.id)),
        ));
    }
    steps.push((
        "let it work again",
        super::resume::command(context, &Stop::on(killed.scope.clone())),
    ));
    out::next_steps(&steps);
}

impl Args {
    pub fn run(self, context: &Context) -> Outcome {
        let scope = stop::Scope::from(self.scope);
        if self.rollback && scope == stop::Scope::default() {
            return Err(Failure::usage(
                "--rollback needs a scope, and nothing was stopped",
                "run `belay kill` alone to stop everything, or add --agent, --tool or --run",
            ));
        }
        let backend = context.backend(Context::narrowed)?;
        let stopped = backend.ask(Kill { scope, reason: self.reason, revoke: self.revoke })?;
        let Stopped { killed, revoked, not_revoked } = &stopped;
        if !context.json {
            print(context, killed, self.revoke.then_some(revoked.len()));
        }
        killed.warnings.iter().for_each(out::warn);
        killed.failures.iter().for_each(|failure| out::warn_parts(&[(BAD, "error: ")], failure));
        let mut exit = if killed.failures.is_empty() { Exit::Done } else { Exit::Partly };
        if let Some(why) = not_revoked {
            out::warn_parts(&[(BAD, "error: ")], &format!("the tokens were not revoked: {why}"));
            exit = Exit::Partly;
        }
        if killed.unknown_name {
            let hint = match killed.scope.tool {
                Some(_) => {
                    "a tool is named plugin_function, 'plugin_*' covers a whole plugin, and "
                }
                None => "",
            };
            let message = format!(
                "no ledger knows {}, so what you meant may still be running; {hint}`belay kill` alone stops everything",
                describe(&killed.scope)
            );
            out::warn_parts(&[(BAD, "error: ")], &message);
            exit = if exit == Exit::Done { Exit::Failed } else { exit };
        }

        let (mut by_deployment, mut rollbacks) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for run in killed.runs.iter().filter(|_| self.rollback) {
            by_deployment.entry(&run.deployment).or_default().push(run.id.to_string());
        }
        for (deployment, runs) in by_deployment {
            let job = Rollback { compensate: self.compensate, ..Rollback::of(Work::Runs(runs)) };
            let there = context.backend(|context| Ok(context.state_folder()?.only(deployment)));
            match there.and_then(|there| rollback::roll_back(context, there, job, self.confirm)) {
                Ok(report) => {
                    exit = if report.is_complete() { exit } else { Exit::Partly };
                    rollbacks.push(report);
                }
                Err(failure) => {
                    failure.warn();
                    exit = Exit::Partly;
                }
            }
        }
        if context.json {
            let mut report = json!(stopped);
            report
                .as_object_mut()
                .map(|object| object.insert("rollbacks".to_owned(), json!(rollbacks)));
            out::json(&report);
        }
        backend.send_news();
        Ok(exit)
    }
}
