//! Running the plugin within its time, and seeing its file changes through.

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use belay_files::{CommitError, Diff, RunName, Stage};
use belay_ledger::{Amounts, Code, Fate, Quantity, Wish};
use belay_sandbox::{Call, Failure, Finished, Replay};
use serde_json::Value;

use super::commit::{self, Uncommitted};
use super::decide::Ending;
use super::flight::Flight;
use super::observe::Watched;
use crate::Refusal;

/// How often a call that lost a race for a file, and has sent nothing, is run in all.
const TRIES: u32 = 10;

/// The least time that a running call asks its budgets for.
const TIME_STEP: Duration = Duration::from_millis(1);

/// A call that has done all that it will.
pub(super) struct Conclusion {
    pub outcome: Result<Value, Ending>,
    pub preview: Option<Diff>,
    pub replay: Option<Replay>,
}

pub(super) fn timeout(limit: Duration) -> Refusal {
    let limit = humantime::format_duration(limit);
    Refusal::new(
        Code::Timeout,
        format!(
            "The call ran past its limit of {limit}, and changed no file. Ask for less in one call."
        ),
    )
}

pub(super) async fn run_and_commit(flight: &Arc<Flight>) -> Conclusion {
    let mut conclusion =
        Conclusion { outcome: Ok(Value::Null), preview: None, replay: flight.replay.clone() };
    if flight.seen.lock().prepaid > 0
        && let Err(error) = flight.core().ledger.sync()
    {
        conclusion.outcome = Err(Refusal::from(error).into());
        return conclusion;
    }
    for tries in 1.. {
        let Finished { result, stage, replay, output } =
            within_time_budget(flight, pin!(start(flight))).await;
        flight.on_tape(|tape, _| {
            tape.ends(&replay, &result);
            if stage.saw_unmerged() {
                tape.give_up("it worked on its run's unmerged files");
            }
        });
        conclusion.replay = Some(replay);
        let halted = flight.seen.lock().take_notes(&stage, &output);
        let concluded = match (halted, result) {
            (Some(ending), _) => Err(ending.into()),
            (None, Err(Failure::Conflict { path })) => Err(CommitError::Conflict { path }.into()),
            (None, result) => {
                commit::conclude(flight, stage, result.map_err(|failure| flight.explain(failure)))
                    .await
            }
        };
        conclusion.outcome = match concluded {
            Ok((value, preview)) => {
                conclusion.preview = preview;
                Ok(value)
            }
            Err(Uncommitted::Ended(ending)) => Err(ending),
            Err(Uncommitted::Failed(CommitError::Conflict { .. }))
                if tries < TRIES && flight.may_run_again() =>
            {
                // Rivals that woke together would only collide again.
                tokio::time::sleep(Duration::from_micros(rand::random_range(0..250 << tries)))
                    .await;
                continue;
            }
            Err(Uncommitted::Failed(error)) => Err(commit::refusal(&error).into()),
        };
        break;
    }
    if let Some(tape) = flight.tape.lock().take() {
        flight.core().finish_tape(*tape);
    }
    conclusion
}

fn start(flight: &Arc<Flight>) -> impl Future<Output = Finished> {
    let (tool, watched) = (&flight.call.tool, Arc::new(Watched(flight.clone())));
    let (plugin, core) = (&tool.plugin, flight.core());
    if flight.job.role().is_agent() {
        *flight.tape.lock() =
            core.tape_for(&flight.call.loaded, &flight.subject, flight.call.arguments.json());
    }
    let time = plugin.limits.time.saturating_sub(flight.started.elapsed());
    let run = RunName { deployment: core.name.as_str().into(), run: flight.subject.run.clone() };
    core.sandbox.call(Call {
        prepared: flight.call.prepared.clone(),
        function: tool.index,
        arguments: flight.call.arguments.clone(),
        grants: plugin.grants.clone(),
        limits: belay_sandbox::Limits { time, ..plugin.limits },
        stage: Stage::new(
            &core.journal,
            plugin.mounts.clone(),
            plugin.stage_limits,
            tool.read_only,
            watched.clone(),
        )
        .in_run(run, &plugin.name),
        replay: flight.replay.clone(),
        host: watched,
        cancel: flight.cancel.clone(),
    })
}

async fn within_time_budget(
    flight: &Arc<Flight>,
    running: Pin<&mut impl Future<Output = Finished>>,
) -> Finished {
    tokio::select! {
        biased;
        finished = running => finished,
        // Most calls end in their first poll, and never need this.
        never = async { Box::pin(meter_time(flight)).await } => match never {},
    }
}

/// Lets a call run for the time that it has reserved, and reserves more whenever that runs out.
async fn meter_time(flight: &Arc<Flight>) -> Infallible {
    loop {
        let (reserved, run_since) = {
            let seen = flight.seen.lock();
            (Duration::from_micros(seen.reserved.count(Quantity::Time)), seen.standing.run_since)
        };
        let run_left = flight.job.terms.run_left(flight.core().ledger.now(), run_since);
        let left = reserved.saturating_sub(flight.started.elapsed());
        tokio::time::sleep(run_left.map_or(left, |run_left| run_left.min(left))).await;
        let elapsed = flight.started.elapsed();
        let wish = Wish {
            need: Amounts::of(
                Quantity::Time,
                (elapsed.saturating_sub(reserved) + TIME_STEP).as_micros(),
            ),
            advance: Amounts::of(Quantity::Time, elapsed.max(Duration::from_secs(1)).as_micros()),
            ..Wish::default()
        };
        let topped = flight.clone();
        // While the ledger is locked the call runs on time that no budget has granted.
        let give_up =
            || flight.is_over() || flight.started.elapsed() > elapsed + Duration::from_millis(500);
        let reserved = flight
            .core()
            .ledger
            .submit_in(flight.job.terms.lanes.clone(), give_up, move |book| {
                topped.reserve(book, wish, None)
            })
            .await;
        if let Err(ending) = reserved
            .unwrap_or_else(|error| Err(flight.cut_off().unwrap_or_else(|| error.into()).into()))
        {
            flight.halt(ending);
            std::future::pending::<()>().await;
        }
    }
}

impl super::flight::Seen {
    /// Notes what a run of the plugin was refused and printed, and gives belay's reason for ending it.
    fn take_notes(&mut self, stage: &Stage, output: &belay_sandbox::Output) -> Option<Ending> {
        stage.denials().iter().for_each(|denial| self.deny_path(denial));
        for (stream, text) in [("stdout", &output.stdout), ("stderr", &output.stderr)] {
            text.lines().for_each(|line| self.log(stream, line));
        }
        self.ending.take()
    }
}

impl Flight {
    fn may_run_again(&self) -> bool {
        !self.is_over() && self.seen.lock().sent.is_empty()
    }

    /// Whether a request left and no answer came.
    pub fn has_unknown_outcome(&self) -> bool {
        self.seen.lock().sent.iter().any(|(_, sent)| sent.fate == Fate::Unknown)
    }

    fn explain(&self, failure: Failure) -> Ending {
        let (code, text) = match failure {
            Failure::ToolError(Value::String(text)) => (Code::ToolError, text),
            Failure::ToolError(Value::Null) => {
                (Code::ToolError, "The tool reported an error, and gave no reason.".to_owned())
            }
            Failure::ToolError(value) => (Code::ToolError, value.to_string()),
            Failure::Trapped(cause) => {
                (Code::Trapped, format!("The plugin crashed: {cause}. No file was changed."))
            }
            Failure::Conflict { path } => {
                return commit::refusal(&CommitError::Conflict { path }).into();
            }
            Failure::Timeout => return timeout(self.time_limit()).into(),
            Failure::OverLimit(limit, most) => {
                let message = format!(
                    "The call went over its limit of {most} {limit}, and changed no file. Ask for less in one call."
                );
                return Refusal::new(Code::OverLimit, message).into();
            }
            Failure::Halted | Failure::Cancelled => {
                return self.cut_off().unwrap_or_else(Refusal::cancelled).into();
            }
            Failure::Unavailable(cause) => {
                return Refusal::unavailable("the sandbox failed", cause).into();
            }
        };
        let refusal = match self.seen.lock().denials.last() {
            // Plugins report a refusal in their own words, and often as a missing file.
            Some(denial) => Refusal::new(
                Code::Blocked,
                format!(
                    "Access to {} was refused: {}. The tool said: {text}",
                    denial.target, denial.reason
                ),
            ),
            None => Refusal::new(code, text),
        };
        refusal.into()
    }
}
