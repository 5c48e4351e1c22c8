use std::fs::File;
use std::io::{BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use belay_supervisor::ledger::audit::{Broken, Verified, verify_export};
use belay_supervisor::text::counted;
use belay_supervisor::{Deployment, read_checkpoints};
use serde_json::json;

use crate::context::Context;
use crate::failure::{Exit, Failure, Outcome};
use crate::out::{self, BAD, GOOD, PLAIN};

/// Verify, export or checkpoint the audit trail
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    job: Job,
}

#[derive(clap::Subcommand)]
enum Job {
    /// Check that no record was edited, removed, reordered or cut off, and name the first that was
    Verify {
        /// An export to check on its own, in place of the ledgers
        #[arg(value_name = "EXPORT")]
        file: Option<PathBuf>,
        /// A file of checkpoints that was kept elsewhere
        #[arg(long, value_name = "FILE")]
        checkpoint: Vec<PathBuf>,
    },
    /// Write one deployment's trail as JSON Lines that can be verified alone
    Export {
        /// Where to write it [default: stdout]
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Print a signed checkpoint of each trail, to keep where this account cannot change it
    Checkpoint,
}

fn unreadable(file: &Path, cause: impl std::fmt::Display) -> Failure {
    Failure::usage(
        format!("{} cannot be read: {cause}", file.display()),
        "give a file that `belay audit` wrote",
    )
}

/// `Err` is a trail that could not be read to its end.
type Verdict = Result<Result<Verified, Broken>, String>;

fn verify(context: &Context, export: Option<&Path>, files: &[PathBuf]) -> Outcome {
    let checkpoints =
        files.iter().map(|file| read_checkpoints(file)).collect::<Result<Vec<_>, _>>()?.concat();
    let mut verdicts: Vec<(String, Verdict)> = Vec::new();
    if let Some(export) = export {
        let verdict = File::open(export)
            .and_then(|file| verify_export(BufReader::with_capacity(1 << 20, file), &checkpoints));
        verdicts.push((
            export.display().to_string(),
            Ok(verdict.map_err(|error| unreadable(export, error))?),
        ));
    } else {
        let state = context.narrowed()?;
        let mut names = state.names()?;
        // A ledger that was removed whole must not pass for having nothing wrong with it.
        names.extend(
            checkpoints
                .iter()
                .map(|it| it.deployment.clone())
                .filter(|_| state.narrowed_to().is_none()),
        );
        if !files.is_empty() && !checkpoints.iter().any(|it| names.contains(&it.deployment)) {
            return Err(Failure::usage(
                format!("none of these checkpoints is of {}", names.join(", ")),
                "give that deployment's file, or leave out --deployment and --config",
            ));
        }
        names.sort_unstable();
        names.dedup();
        for name in names {
            let own: Vec<_> =
                checkpoints.iter().filter(|it| it.deployment == name).cloned().collect();
            let verdict = state
                .deployment(&name)
                .and_then(|deployment| Ok(deployment.ledger.verify(&own)?));
            verdicts.push((name, verdict.map_err(|error| error.to_string())));
        }
    }
    let whole = verdicts.iter().all(|(_, verdict)| matches!(verdict, Ok(Ok(_))));
    if context.json {
        let trail = |(name, verdict): &(String, Verdict)| match verdict {
            Ok(Ok(verified)) => {
                json!({ "name": name, "ok": true, "records": verified.records, "vouched_to": verified.vouched_to })
            }
            Ok(Err(broken)) => {
                json!({ "name": name, "ok": false, "first_bad": broken.seq, "message": broken.to_string() })
            }
            Err(error) => json!({ "name": name, "ok": false, "message": error }),
        };
        out::json(
            &json!({ "ok": whole, "trails": verdicts.iter().map(trail).collect::<Vec<_>>() }),
        );
    }
    for (name, verdict) in verdicts.iter().filter(|_| !context.json) {
        match verdict {
            Ok(Ok(Verified { records, vouched_to })) => {
                let vouched = match vouched_to {
                    0 => "no outside checkpoint was given".to_owned(),
                    _ => {
                        format!("an outside checkpoint vouches for them up to record {vouched_to}")
                    }
                };
                out::parts(&[
                    (GOOD, "ok: "),
                    (
                        PLAIN,
                        &format!(
                            "{name} has {} in one unbroken chain; {vouched}",
                            counted(*records, "record")
                        ),
                    ),
                ]);
            }
            Ok(Err(broken)) => {
                out::parts(&[(BAD, "BROKEN: "), (PLAIN, &format!("in {name}, {broken}"))])
            }
            Err(error) => out::parts(&[(BAD, "BROKEN: "), (PLAIN, &format!("{name}: {error}"))]),
        }
    }
    Ok(if whole { Exit::Done } else { Exit::Failed })
}

/// The deployment that the options name, or else the only one, or else that of the config here.
fn one_deployment(context: &Context) -> Outcome<Deployment> {
    let state = context.state()?;
    let names = state.names()?;
    let only = names.first().filter(|_| names.len() == 1).cloned();
    let name = only.or_else(|| state.deployment_bound_to(context.config_path()));
    let several = || {
        Failure::usage(
            format!("there are several deployments: {}", names.join(", ")),
            "pick one with --deployment NAME",
        )
    };
    Ok(state.deployment(&name.ok_or_else(several)?)?)
}

fn export(context: &Context, output: Option<&Path>) -> Outcome {
    let ledger = one_deployment(context)?.ledger;
    let write = |sink: &mut dyn Write| -> Outcome<u64> {
        let mut sink = BufWriter::with_capacity(1 << 20, sink);
        let records = ledger.export(&mut sink)?;
        Ok(sink.flush().map(|()| records)?)
    };
    let Some(output) = output else {
        if out::is_terminal() {
            return Err(Failure::usage(
                "an export holds raw text from tools, so it is not shown on a terminal",
                "pass --output FILE, or read it with `belay log`",
            ));
        }
        return write(&mut std::io::stdout().lock()).map(|_| Exit::Done);
    };
    let mut file =
        tempfile::NamedTempFile::new_in(std::path::absolute(output)?.parent().unwrap_or(output))?;
    let records = write(&mut file)?;
    file.persist(output).map_err(Failure::failed)?;
    match context.json {
        true => out::json(&json!({ "records": records, "output": output })),
        false => {
            out::line(format!("Wrote {} to {}.", counted(records, "record"), output.display()))
        }
    }
    Ok(Exit::Done)
}

impl Args {
    pub fn run(self, context: &Context) -> Outcome {
        match self.job {
            Job::Verify { file, checkpoint } => verify(context, file.as_deref(), &checkpoint),
            Job::Export { output } => export(context, output.as_deref()),
            Job::Checkpoint => {
                for deployment in context.state()?.deployments()? {
                    out::json_line(&deployment.ledger.checkpoint()?);
                }
                Ok(Exit::Done)
            }
        }
    }
}
