//! Times belay through the interfaces that its users call, beside other MCP servers.

mod belay;
mod client;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod layout;
mod measure;
mod mock;
mod peers;
mod report;
mod rows;

use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::{Args, Parser};
use serde_json::Value;

use client::{Client, Exchange};
use measure::{Unit, median};
use rows::Row;

/// Times MCP servers over stdio. Every reply is checked.
#[derive(Parser)]
enum Cli {
    /// Times one tool of any MCP stdio server.
    Mcp(AnyServer),
    /// Times belay, beside the peers that are given, and prints Markdown tables.
    Compare(Bench),
    /// Traces a release build of belay, and prints crates/cli/layout.ld for it.
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    Layout {
        /// The belay binary.
        #[arg(value_parser = existing)]
        belay: PathBuf,
    },
}

#[derive(Args)]
struct AnyServer {
    /// The tool to call.
    #[arg(long)]
    tool: String,
    /// Its arguments, as JSON.
    #[arg(long, default_value = "{}", value_parser = json)]
    args: Value,
    /// The result that each call must give, as JSON. Without it, any that is not an error will do.
    #[arg(long, value_parser = json)]
    expect: Option<Value>,
    /// Calls in each round.
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u32).range(1..))]
    calls: u32,
    /// Calls in flight at once, for the throughput.
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..))]
    in_flight: u16,
    /// The command that starts the server.
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

#[derive(Args, Default)]
pub struct Bench {
    /// The belay binary. Time a release build.
    #[arg(long, value_name = "PATH", value_parser = existing)]
    belay: PathBuf,
    /// The wassette binary.
    #[arg(long, value_name = "PATH", value_parser = existing)]
    wassette: Option<PathBuf>,
    /// The act binary.
    #[arg(long, value_name = "PATH", value_parser = existing, requires = "act_component")]
    act: Option<PathBuf>,
    /// A component made with act-sdk, with the tools `echo(text)` and `spin()`.
    #[arg(long, value_name = "PATH", value_parser = existing, requires = "act")]
    act_component: Option<PathBuf>,
    /// Another build of `builtin:files` to read and write with, for a peer that cannot link this one.
    #[arg(long, value_name = "PATH", value_parser = existing)]
    files_component: Option<PathBuf>,
    /// The folder where examples/plugins/build left python.wasm and javascript.wasm.
    #[arg(long, value_name = "FOLDER", default_value = "target/examples")]
    examples: PathBuf,
    /// Runs only these rows.
    #[arg(long, value_name = "ROWS", value_delimiter = ',')]
    only: Vec<Row>,
    /// Uses small counts and sizes, to check that the rows work. The figures mean little.
    #[arg(long)]
    quick: bool,
}

impl Bench {
    fn size<T>(&self, full: T, quick: T) -> T {
        if self.quick { quick } else { full }
    }

    fn rounds(&self) -> usize {
        self.size(measure::ROUNDS, 1)
    }
}

fn json(text: &str) -> serde_json::Result<Value> {
    serde_json::from_str(text)
}

/// Absolute, since each server runs in a folder of its own.
fn existing(text: &str) -> std::io::Result<PathBuf> {
    std::fs::metadata(text).and_then(|_| std::path::absolute(text))
}

fn main() -> ExitCode {
    let outcome = match Cli::parse() {
        Cli::Mcp(server) => time_any_server(&server),
        Cli::Compare(bench) => rows::run(&bench),
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        Cli::Layout { belay } => layout::print(&Bench { belay, ..Bench::default() }),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn time_any_server(server: &AnyServer) -> Result<()> {
    let (program, arguments) = server.command.split_first().context("give a command")?;
    let mut client = Client::start(Command::new(program).args(arguments))?;
    client.await_tools(&[&server.tool])?;
    let exchange = Exchange::new(&server.tool, server.args.clone(), server.expect.clone());
    let exchanges = vec![exchange; server.calls as usize];

    client.latencies(&exchanges).context("while warming up")?;
    let (mut latencies, mut rates) = (Vec::new(), Vec::new());
    for _ in 0..measure::ROUNDS {
        latencies.extend(client.latencies(&exchanges)?);
        rates.push(client.throughput(&exchanges, server.in_flight.into())?);
    }
    println!("| {} | |\n|---|---|", server.tool);
    println!("| one at a time, median | {} |", Unit::Seconds.show(median(&latencies)));
    println!("| one at a time, p99 | {} |", Unit::Seconds.show(measure::p99(&latencies)));
    println!("| {} in flight | {} |", server.in_flight, Unit::PerSecond.show(median(&rates)));
    Ok(())
}
