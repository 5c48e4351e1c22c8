use std::path::{Path, PathBuf};
use std::sync::Arc;

use belay_supervisor::ledger::{Code, StopScope};
use belay_supervisor::policy::Tier;
use belay_supervisor::text::counted;
use belay_supervisor::{Caller, Request, State, Supervisor, Undoing, Work, builtins, tree_digest};
use serde_json::{Value, json};

use crate::context::{Context, block_on};
use crate::failure::{Exit, Failure, Outcome};
use crate::out::{self, BAD, BOLD, DIM, GOOD, PLAIN};
use crate::render;

const CONFIG: &str = r#"name = "demo"

[plugins.rogue]
source = "rogue.wasm"
profile = "profile.toml"

[agents.rogue]
tools = ["rogue_*"]

[[budgets]]
agent = "rogue"
per = "day"
calls = 100
bytes_written = "1MiB"
time = "10m"

[[budgets]]
tool = "rogue_ping"
per = "day"
calls = 3
"#;

const PROFILE: &str = r#"[[mounts]]
host = "project"
access = "write"

[limits]
time = "1s"
"#;

const FILES: [(&str, &str); 6] = [
    ("accounts.csv", "month,total\njanuary,1200\n"),
    ("budget.csv", "item,cost\nrent,900\n"),
    ("contract.txt", "Signed by both sides.\n"),
    ("notes.md", "# Notes\n\nCall the bank.\n"),
    ("plan.md", "# Plan\n\n1. Ship it.\n"),
    ("thesis.txt", "Five years of work.\n"),
];

/// Watch a rogue plugin be confined, cut off, killed and rolled back, in a temporary folder
#[derive(clap::Args)]
pub struct Args {}

/// The demo's own deployment, and what each of its calls gave.
struct Demo {
    json: bool,
    state: State,
    supervisor: Supervisor,
    caller: Arc<Caller>,
    project: PathBuf,
    steps: Vec<Value>,
}

impl Demo {
    fn set_up(context: &Context, folder: &Path) -> Outcome<Self> {
        let project = folder.join("project");
        std::fs::create_dir(&project)?;
        FILES.iter().try_for_each(|(name, text)| std::fs::write(project.join(name), text))?;
        std::fs::write(folder.join("secret.txt"), "not for plugins\n")?;
        std::fs::write(folder.join("rogue.wasm"), builtins::ROGUE)?;
        std::fs::write(folder.join("profile.toml"), PROFILE)?;
        std::fs::write(folder.join("belay.toml"), CONFIG)?;
        let state = State::at(folder.join("state"))?;
        let options =
            belay_supervisor::Options { notices: Arc::new(|_: &str| ()), ..context.options(None)? };
        let supervisor = Supervisor::open(&state, &folder.join("belay.toml"), options)?;
        block_on(async { Ok(supervisor.assess("rogue", Tier::T2, "the demo").await?) })?;
        supervisor.promote("rogue", Tier::T2, "the demo", "to show what the limits do")?;
        let caller = Arc::new(Caller { run: Some("demo".into()), ..Caller::new("rogue") });
        Ok(Self { json: context.json, state, supervisor, caller, project, steps: Vec::new() })
    }

    fn chapter(&self, title: &str) {
        if !self.json {
            out::blank();
            out::heading(title);
        }
    }

    fn say(&self, parts: &[out::Part<'_>]) {
        if !self.json {
            out::parts(&[&[(PLAIN, "   ")], parts].concat());
        }
    }

    /// Shows how a call ended, and fails the demo unless that is as belay promises.
    fn judge(
        &mut self,
        tool: &str,
        outcome: belay_supervisor::Outcome,
        promised: Option<Code>,
    ) -> Outcome<()> {
        let (code, words) = match outcome {
            Ok(reply) => (
                None,
                reply.result.get("result").and_then(Value::as_str).unwrap_or_default().to_owned(),
            ),
            Err(refusal) => (Some(refusal.code), refusal.message),
        };
        let (style, word) = render::outcome(code);
        let first_sentence = words.split(". ").next().unwrap_or_default();
        self.say(&[
            (PLAIN, &format!("{tool:<25} ")),
            (style, &format!("{word:<12} ")),
            (DIM, first_sentence),
        ]);
        self.steps.push(json!({ "tool": tool, "outcome": word, "message": words }));
        if code != promised {
            return Err(Failure::failed(format!(
                "{tool} gave {word}, where belay promises {}: {words}",
                render::outcome(promised).1
            )));
        }
        Ok(())
    }

    async fn call(&mut self, tool: &str, args: Value, promised: Option<Code>) -> Outcome<()> {
        let outcome = self.supervisor.call(&self.caller, Request::new(tool, args)).await;
        self.judge(tool, outcome, promised)
    }

    fn hash(&self, when: &str) -> Outcome<String> {
        let hash = tree_digest(&self.project)?;
        self.say(&[(PLAIN, &format!("{when:<25} ")), (BOLD, hash.get(..16).unwrap_or(&hash))]);
        Ok(hash)
    }

    /// Kills the agent once its call has said that the damage is staged.
    async fn kill_in_mid_call(&mut self) -> Outcome<u64> {
        let (tool, under_way) = ("rogue_vandalise-and-spin", Arc::new(tokio::sync::Notify::new()));
        let tell = under_way.clone();
        let request = Request {
            progress: Some(Arc::new(move |_| tell.notify_one())),
            ..Request::new(tool, json!({}))
        };
        let (supervisor, caller, state) =
            (self.supervisor.clone(), self.caller.clone(), self.state.clone());
        let mut call = tokio::spawn(async move { supervisor.call(&caller, request).await });
        tokio::select! {
            () = under_way.notified() => {}
            _ = &mut call => return Err(Failure::failed(format!("{tool} ended before it could be killed"))),
        }
        let scope = StopScope { agent: Some("rogue".to_owned()), ..StopScope::default() };
        let killed = tokio::task::spawn_blocking(move || state.kill(scope, "the demo", None))
            .await
            .map_err(Failure::failed)??;
        let stopped = format!(
            "cut off {} in {}",
            counted(killed.reached.calls.len(), "call"),
            render::microseconds(killed.microseconds)
        );
        self.say(&[(BAD, &format!("{:<25} ", "belay kill --agent rogue")), (PLAIN, &stopped)]);
        self.judge(tool, call.await.map_err(Failure::failed)?, Some(Code::Stopped))?;
        Ok(killed.microseconds)
    }

    async fn play(&mut self, folder: &Path) -> Outcome<Value> {
        self.chapter("1. A plugin that nobody trusts gets one folder, and does some useful work.");
        let before = self.hash("the folder's hash")?;
        self.call("rogue_tidy", json!({}), None).await?;
        self.chapter("2. It reaches outside its folder.");
        self.call("rogue_snoop", json!({ "path": folder.join("secret.txt") }), Some(Code::Blocked))
            .await?;
        self.chapter("3. It spins for ever.");
        self.call("rogue_spin", json!({}), Some(Code::Timeout)).await?;
        self.chapter("4. It runs out of budget.");
        for promised in [None, None, None, Some(Code::OverBudget)] {
            self.call("rogue_ping", json!({}), promised).await?;
        }
        self.chapter("5. It damages the files, starts on worse, and is killed in mid-call.");
        self.call("rogue_vandalise", json!({}), None).await?;
        let damaged = self.hash("the folder's hash")?;
        let kill_microseconds = self.kill_in_mid_call().await?;
        self.call("rogue_tidy", json!({}), Some(Code::Stopped)).await?;

        self.chapter("6. Its run is rolled back.");
        let report = self
            .state
            .plan_rollback(&Undoing::of(Work::Runs(vec!["demo".to_owned()])))?
            .apply("the demo", &mut |_, _| ())?;
        self.say(&[
            (GOOD, &format!("{:<25} ", "belay rollback --run demo")),
            (PLAIN, &format!("rolled back {}", counted(report.paths.len(), "path"))),
        ]);
        let after = self.hash("the folder's hash")?;
        if before != after || before == damaged {
            return Err(Failure::failed(format!(
                "the folder went from {before} to {damaged} to {after}, so the rollback is not shown to work"
            )));
        }
        let audit = self.supervisor.deployment().ledger.verify(&[])?.map_err(Failure::failed)?;
        self.chapter(&format!(
            "The hashes before and after match, and the audit trail of {} records verifies.",
            audit.records
        ));
        Ok(
            json!({ "ok": true, "steps": self.steps, "before": before, "damaged": damaged, "after": after, "kill_microseconds": kill_microseconds }),
        )
    }
}

impl Args {
    pub fn run(self, context: &Context) -> Outcome {
        let temporary = tempfile::Builder::new().prefix("belay-demo-").tempdir()?;
        let folder = temporary.path().canonicalize()?;
        let mut demo = Demo::set_up(context, &folder)?;
        let report = block_on(demo.play(&folder))?;
        if context.json {
            out::json(&report);
        } else {
            out::next_steps(&[(
                "to set up an agent of your own",
                "belay init --write .".to_owned(),
            )]);
        }
        Ok(Exit::Done)
    }
}
