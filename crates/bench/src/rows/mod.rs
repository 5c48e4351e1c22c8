//! The rows of `compare`.

mod beside;
mod console;
mod decision;
mod files;
mod fleet;
mod floor;
mod http;
mod ledger;
mod library;
mod metering;
mod network;
mod records;
mod scale;
mod stop;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::Bench;
use crate::report::{Line, tables};

const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Row {
    /// Echo, one call at a time
    Echo,
    /// Echo, 32 calls in flight
    Throughput,
    /// Read a 4 KiB file
    Read,
    /// Write a 4 KiB file
    Write,
    /// The two syncs of a write, in SQLite alone
    Syncs,
    /// Echo that asks for progress, on stdio and over HTTP
    Progress,
    /// Echo in Python
    Python,
    /// Echo in JavaScript
    Javascript,
    /// One call from the shell
    Shell,
    /// Echo while two calls spin
    Spin,
    /// Echo over HTTP, one at a time and on 32 connections
    Http,
    /// Memory and `belay kill` with 1,000 clients over HTTP
    Clients,
    /// Echo with ten budgets against one
    Budgets,
    /// Roll back 10,000 files
    Rollback,
    /// An edit in a tree of 100,000 files
    Edit,
    /// An append to a 1 GiB file
    Append,
    /// Peak memory while staging 1 GiB
    Stage,
    /// Memory when idle, and after a million calls
    Memory,
    /// `belay kill` with 64 calls in 4 processes
    Stop,
    /// The same, while another program writes to the disk
    BusyStop,
    /// How far a deadline is overshot
    Deadline,
    /// `belay audit verify`, `audit export` and `migrate`
    Audit,
    /// What belay adds to a keep-alive request
    Request,
    /// Peak memory in a 100 MiB download
    Download,
    /// A decision among 1,000 rules, in this process
    Decision,
    /// JSON, a regex, compression and a sieve, against unmetered wasmtime
    Metering,
    /// Echo from a program that embeds the supervisor
    Library,
    /// 1, 2 and 4 nodes on PostgreSQL, and a kill of them all
    Fleet,
    /// 1 MiB of arguments, 200 plugins, 1,000 rules and a search of 100,000 files
    Inputs,
    /// Calls, commands and the console with 10 million records
    Records,
    /// Drawing the console's pages in Chromium
    Console,
}

impl Row {
    fn measure(self, bench: &Bench) -> Result<Vec<Line>> {
        let line = match self {
            Self::Echo => beside::echo(bench),
            Self::Throughput => beside::throughput(bench),
            Self::Read => beside::read(bench),
            Self::Write => beside::write(bench),
            Self::Syncs => floor::syncs(bench),
            Self::Progress => return http::progress(bench),
            Self::Python => beside::example(bench, "Python"),
            Self::Javascript => beside::example(bench, "JavaScript"),
            Self::Shell => beside::shell(bench),
            Self::Spin => beside::spin(bench),
            Self::Http => return http::echo(bench),
            Self::Clients => return http::clients(bench),
            Self::Budgets => ledger::budgets(bench),
            Self::Rollback => files::rollback(bench),
            Self::Edit => files::edit(bench),
            Self::Append => files::append(bench),
            Self::Stage => files::stage(bench),
            Self::Memory => return ledger::memory(bench),
            Self::Stop => return stop::kill(bench, "`belay kill`"),
            Self::BusyStop => return stop::kill_on_busy_disk(bench),
            Self::Deadline => stop::deadline(bench),
            Self::Audit => return ledger::audit(bench),
            Self::Request => network::request(bench),
            Self::Download => network::download(bench),
            Self::Metering => return metering::metering(bench),
            Self::Library => return library::echo(bench),
            Self::Fleet => return fleet::fleet(bench),
            Self::Inputs => return scale::inputs(bench),
            Self::Records => return records::records(bench),
            Self::Console => return console::pages(bench),
            Self::Decision => decision::decision(bench),
        };
        Ok(vec![line?])
    }
}

/// A row that fails is named, and the others still run.
pub fn run(bench: &Bench) -> Result<()> {
    let rows = if bench.only.is_empty() { Row::value_variants() } else { &bench.only };
    let (mut lines, mut failed) = (Vec::new(), Vec::new());
    for row in rows {
        let name = row.to_possible_value().map(|value| value.get_name().to_owned());
        let name = name.unwrap_or_default();
        eprintln!("measuring {name}");
        // Or this row's syncs would wait for the gigabytes that an earlier one wrote and removed.
        rustix::fs::sync();
        match row.measure(bench) {
            Ok(measured) => lines.extend(measured),
            Err(error) => {
                eprintln!("{name} failed: {error:#}");
                failed.push(name);
            }
        }
    }
    print!("{}", tables(&lines));
    ensure!(failed.is_empty(), "these rows failed: {}", failed.join(", "));
    Ok(())
}

/// The figures of two contestants.
fn pair(figures: Vec<f64>) -> Result<[f64; 2]> {
    figures.try_into().map_err(|_| anyhow::anyhow!("there were not two contestants"))
}
