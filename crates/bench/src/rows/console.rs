//! How soon the console's pages appear in Chromium, at their limits and at a tenth of those.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use belay_testkit::{in_repo, on_path};
use serde_json::{Value, json};

use super::http;
use crate::Bench;
use crate::belay::{AGENT, Deployment, ECHO_AND_FILES, RUN, WORK_MOUNT, echoes};
use crate::client::Exchange;
use crate::measure::{Unit, median, time_command};
use crate::report::Line;

const ASK_RULE: &str =
    "[[rules]]\ntool = \"files_append-file\"\nclass = \"write\"\naction = \"ask\"\n";

const PAGES: [&str; 4] = [
    "the overview, after 100,000 calls",
    "a list of 100 runs",
    "a run with a diff of 4,000 lines",
    "50 approvals, one with such a diff",
];

/// Fills a deployment to so many tenths, and gives the seconds of each of `PAGES`.
fn time_pages(bench: &Bench, tenths: usize) -> Result<Vec<f64>> {
    let deployment = Deployment::new(bench, &ECHO_AND_FILES, WORK_MOUNT, ASK_RULE)?;
    for run in (0..10 * tenths - 1).map(|number| format!("run-{number}")) {
        deployment.run(&["call", AGENT, "echo_echo", r#"{"text": ""}"#, "--run", &run])?;
    }
    let mut client = deployment.serve()?;
    client.throughput(&echoes("echo_echo", bench.size(10_000, 10) * tenths), 32)?;
    let lines = (1..400 * tenths).map(|line| format!("this is line {line}\n"));
    let content: String = lines.chain(["the last line\n".into()]).collect();
    let file = |path: String| json!({ "path": path, "content": content });
    client.call(&Exchange::new("files_write-file", file("written".into()), None))?;
    for number in 0..5 * tenths {
        client.begin(&Exchange::new("files_append-file", file(format!("held-{number}")), None))?;
        client.reply()?.refused_as("pending-approval")?;
    }
    let approvals = deployment.json(&["approvals"])?.1;
    let approval = approvals.pointer("/0/id").and_then(Value::as_str).context("no approval")?;

    let key = http::credential(&deployment, &["operator", "add", "viewer", "--role", "view"])?;
    let server = http::serve(&deployment)?;
    let setting = json!({
        "chromium": on_path("chromium").context("install chromium")?,
        "url": server.url(),
        "key": key,
        "rounds": bench.rounds(),
        "pages": [
            ["#/overview", "Calls"],
            ["#/runs", "run-0"],
            [format!("#/runs/{RUN}"), "the last line"],
            [format!("#/approvals/{approval}"), "the last line"],
        ],
    });
    let mut node = Command::new("node");
    node.arg(in_repo("tests/serve/drawing.js")).env("SETTING", setting.to_string());
    let seconds: Vec<Vec<f64>> = serde_json::from_str(&time_command(&mut node)?.1)?;
    ensure!(seconds.len() == PAGES.len(), "a page was not timed");
    Ok(seconds.iter().map(|rounds| median(rounds)).collect())
}

pub fn pages(bench: &Bench) -> Result<Vec<Line>> {
    let figures = time_pages(bench, 10)?.into_iter().zip(time_pages(bench, 1)?);
    let line = |(page, (large, small))| {
        Line::against(format!("console: {page}"), Unit::Seconds, large, ("a tenth", small))
    };
    Ok(PAGES.into_iter().zip(figures).map(line).collect())
}
