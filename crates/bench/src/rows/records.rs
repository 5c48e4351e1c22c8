//! Calls, commands and the console on a ledger of 10 million records, against a small one.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::scale::{command, config_lines};
use super::{http, pair};
use crate::Bench;
use crate::belay::{AGENT, Deployment, ECHO_AND_FILES, RUN, WORK_MOUNT, echoes};
use crate::measure::{Unit, alternate};
use crate::report::Line;

const ASK_RULE: &str = "[[rules]]\ntool = \"echo_echo\"\nwhen = [{ arg = \"/text\", regex = \"ask .*\" }]\naction = \"ask\"\n";

fn text_at<'a>(printed: &'a Value, pointer: &str) -> Result<&'a str> {
    printed
        .pointer(pointer)
        .and_then(Value::as_str)
        .with_context(|| format!("no {pointer} in {printed}"))
}

/// The id of a new approval.
fn hold(deployment: &Deployment, round: usize) -> Result<String> {
    let arguments = json!({ "text": format!("ask {round}") }).to_string();
    let output =
        deployment.command(&["call", AGENT, "echo_echo", &arguments, "--json"]).output()?;
    Ok(text_at(&serde_json::from_slice(&output.stdout)?, "/approval")?.to_owned())
}

/// The id of a new run with a file that waits for a merge.
fn unmerged(deployment: &Deployment, round: usize) -> Result<String> {
    let run = format!("run-{round}");
    let arguments = json!({ "path": run, "content": "text" }).to_string();
    deployment.run(&["call", AGENT, "files_write-file", &arguments, "--run", &run])?;
    Ok(run)
}

/// Sets up what a command needs, and gives the seconds of the command alone.
type Timed = fn(&Deployment, usize) -> Result<(f64, String)>;

const PROMOTE: [&str; 6] = ["promote", AGENT, "T2", "--reason", "benchmark", "--yes"];

const WITH_SETUP: [(&str, Timed); 8] = [
    ("approve", |it, round| it.run(&["approve", &hold(it, round)?, "--yes"])),
    ("deny", |it, round| it.run(&["deny", &hold(it, round)?])),
    ("merge", |it, round| {
        let run = unmerged(it, round)?;
        let (_, diff) = it.json(&["diff", &run])?;
        it.run(&["merge", &run, "--yes", "--digest", text_at(&diff, "/digest")?])
    }),
    ("discard", |it, round| it.run(&["discard", &unmerged(it, round)?, "--yes"])),
    ("operator add", |it, round| {
        it.run(&["operator", "add", &format!("o{round}"), "--role", "view"])
    }),
    ("demote", |it, _| {
        let timed = it.run(&["demote", AGENT])?;
        it.run(&PROMOTE).map(|_| timed)
    }),
    ("promote", |it, _| it.run(&["demote", AGENT]).and_then(|_| it.run(&PROMOTE))),
    ("resume", |it, _| {
        it.run(&["kill"]).and_then(|_| it.run(&["resume", "--reason", "benchmark", "--yes"]))
    }),
];

/// What the console's pages ask for.
fn console(
    bench: &Bench,
    title: &str,
    deployments: [&Deployment; 2],
    small: &str,
) -> Result<Vec<Line>> {
    let open = |deployment| {
        let key = http::credential(deployment, &["operator", "add", "viewer", "--role", "view"])?;
        Ok((http::serve(deployment)?, key))
    };
    let mut servers = deployments.map(open).into_iter().collect::<Result<Vec<_>>>()?;
    let paths = [
        "/api/console/pulse".to_owned(),
        "/api/console/activity?window=day".to_owned(),
        "/api/runs?limit=100".to_owned(),
        format!("/api/log?run={RUN}&limit=200"),
        "/api/log?kinds=news".to_owned(),
        format!("/api/console/changes?id={RUN}"),
        "/metrics".to_owned(),
    ];
    let row = |path: &String| {
        let times =
            alternate(bench.rounds() * 3, &mut servers, |(server, key)| server.time_get(path, key));
        let [large, less] = pair(times?)?;
        Ok(Line::against(format!("{title}: `{path}`"), Unit::Seconds, large, (small, less)))
    };
    paths.iter().map(row).collect()
}

pub fn records(bench: &Bench) -> Result<Vec<Line>> {
    let profile = format!("{WORK_MOUNT}review = \"merge\"\n");
    let deployment = || Deployment::new(bench, &ECHO_AND_FILES, &profile, ASK_RULE);
    let (large, small) = (deployment()?, deployment()?);
    let (thousands, batch) = (bench.size(5000, 2), echoes("echo_echo", 1000));
    for (deployment, thousands) in [(&large, thousands), (&small, 1)] {
        let mut client = deployment.serve()?;
        (0..thousands).try_for_each(|_| client.throughput(&batch, 32).map(drop))?;
    }
    // A call leaves two records.
    let (title, less) = (format!("{} records", thousands * 2000), "with 2,000");
    let mut lines = config_lines(bench, &title, less, [&large, &small])?;
    lines.extend(console(bench, &title, [&large, &small], less)?);
    for words in [
        &["status"][..],
        &["log"],
        &["runs"],
        &["alerts"],
        &["show", RUN],
        &["diff", RUN],
        &["approvals"],
        &["check"],
        &["explain", AGENT, "echo_echo", r#"{"text": ""}"#],
        &["charge", AGENT, "0"],
        &["token", "issue", AGENT],
        &["review", AGENT],
        &["evidence", AGENT],
        &["gate", AGENT],
        &["drill"],
        &["audit", "checkpoint"],
        &["gc"],
        &["rollback", "--run", RUN, "--dry-run"],
    ] {
        lines.push(command(bench, &title, [&large, &small], less, words)?);
    }
    let mut rounds = 0..;
    for (name, timed) in WITH_SETUP {
        let [large, small] = pair(alternate(bench.rounds() * 3, &mut [&large, &small], |it| {
            Ok(timed(it, rounds.next().unwrap_or_default())?.0)
        })?)?;
        let title = format!("{title}: `belay {name}`");
        lines.push(Line::against(title, Unit::Seconds, large, (less, small)));
    }
    lines.push(command(bench, &title, [&large, &small], less, &["kill"])?);
    Ok(lines)
}
