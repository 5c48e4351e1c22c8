//! A belay deployment in a temporary folder, driven only through its commands and config.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::Bench;
use crate::client::{Client, Exchange};
use crate::measure::{isolated, time_command};

pub const AGENT: &str = "bench";
pub const RUN: &str = "bench-run";

/// A profile that grants the deployment's `work` folder.
pub const WORK_MOUNT: &str = "[[mounts]]\nhost = \"work\"\nguest = \"/work\"\naccess = \"write\"\n";

/// T2 needs these written out. They take the place of the same daily defaults.
const BUDGETS_FOR_T2: &str = "per = \"day\"\ncalls = 1000000000\ntime = \"1000h\"\n\
    bytes_written = \"1TiB\"\nbytes_sent = \"1TiB\"\n";

pub enum Source<'a> {
    Builtin,
    Bytes(&'a [u8]),
}

pub const ECHO_AND_FILES: [(&str, Source); 2] =
    [("echo", Source::Bytes(belay_plugins::ECHO)), ("files", Source::Builtin)];

pub struct Deployment {
    binary: PathBuf,
    folder: TempDir,
}

impl Deployment {
    /// One agent at T2 with every tool of `plugins`, which share `profile`. `config` is appended.
    pub fn new(
        bench: &Bench,
        plugins: &[(&str, Source)],
        profile: &str,
        config: &str,
    ) -> Result<Self> {
        let deployment = Self { binary: bench.belay.clone(), folder: tempfile::tempdir()? };
        let root = deployment.folder.path();
        let mut text = String::from("name = \"bench\"\n");
        for (name, source) in plugins {
            let source = match source {
                Source::Builtin => format!("builtin:{name}"),
                Source::Bytes(bytes) => {
                    fs::write(root.join(format!("{name}.wasm")), bytes)?;
                    format!("{name}.wasm")
                }
            };
            text += &format!("[plugins.{name}]\nsource = {source:?}\nprofile = \"profile.toml\"\n");
        }
        let tools: Vec<_> = plugins.iter().map(|(name, _)| format!("{name}_*")).collect();
        text += &format!("[agents.{AGENT}]\ntools = {tools:?}\nhold = \"0s\"\n{config}");
        text += &format!("\n[[budgets]]\nagent = \"{AGENT}\"\n{BUDGETS_FOR_T2}");
        fs::write(root.join("belay.toml"), text)?;
        fs::write(root.join("profile.toml"), profile)?;
        fs::create_dir(deployment.work())?;
        deployment.run(&["promote", AGENT, "T2", "--reason", "benchmark", "--yes"])?;
        Ok(deployment)
    }

    pub fn with_echo(bench: &Bench, config: &str) -> Result<Self> {
        Self::new(bench, &[("echo", Source::Bytes(belay_plugins::ECHO))], "", config)
    }

    pub fn with_files(bench: &Bench) -> Result<Self> {
        Self::new(bench, &[("files", Source::Builtin)], WORK_MOUNT, "")
    }

    /// The probe is compiled here, so that no server's time or memory includes that.
    pub fn with_probe(bench: &Bench, profile: &str) -> Result<Self> {
        let probe = [("probe", Source::Bytes(belay_plugins::PROBE))];
        let deployment = Self::new(bench, &probe, profile, "")?;
        deployment.run(&["call", AGENT, "probe_echo", r#"{"text": ""}"#])?;
        Ok(deployment)
    }

    /// Moves its ledger into PostgreSQL, and returns the seconds that took.
    pub fn move_to(&self, database: &str) -> Result<f64> {
        let config = self.config();
        fs::write(&config, format!("ledger = {database:?}\n{}", fs::read_to_string(&config)?))?;
        Ok(self.run(&["migrate"])?.0)
    }

    pub fn config(&self) -> PathBuf {
        self.folder.path().join("belay.toml")
    }

    pub fn state(&self) -> PathBuf {
        self.folder.path().join("state")
    }

    pub fn work(&self) -> PathBuf {
        self.folder.path().join("work")
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = isolated(&self.binary, self.folder.path());
        command.env("BELAY_STATE", self.state()).args(arguments);
        command
    }

    /// Returns the command's seconds and its stdout.
    pub fn run(&self, arguments: &[&str]) -> Result<(f64, String)> {
        time_command(&mut self.command(arguments))
    }

    /// Returns the command's seconds and what it printed with `--json`.
    pub fn json(&self, arguments: &[&str]) -> Result<(f64, Value)> {
        let (seconds, printed) = self.run(&[arguments, &["--json"]].concat())?;
        Ok((seconds, printed.parse()?))
    }

    pub fn serve(&self) -> Result<Client> {
        Client::start(&mut self.command(&["mcp", AGENT, "--run", RUN]))
    }
}

/// A call of the probe's `script`, and the outputs that its steps must give.
pub fn script(steps: Vec<(&str, Value)>, outputs: Option<Value>) -> Exchange {
    let steps: Vec<_> =
        (steps.into_iter())
            .map(|(tag, val)| {
                if val.is_null() {
                    json!({ "tag": tag })
                } else {
                    json!({ "tag": tag, "val": val })
                }
            })
            .collect();
    Exchange::new("probe_script", json!({ "steps": steps }), outputs)
}

/// Calls of an echo tool, each with a text of its own.
pub fn echoes(tool: &str, count: usize) -> Vec<Exchange> {
    (0..count)
        .map(|index| {
            let text = format!("hello {index}");
            Exchange::new(tool, json!({ "text": text }), Some(text.into()))
        })
        .collect()
}
