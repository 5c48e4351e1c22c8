//! Large inputs, each against a small one, to show how the cost grows.

use anyhow::Result;
use serde_json::json;

use super::pair;
use crate::Bench;
use crate::belay::{AGENT, Deployment, Source, echoes};
use crate::client::Exchange;
use crate::measure::{Unit, alternate, median};
use crate::report::Line;

/// A command's median time in a large deployment against a small one.
pub fn command(
    bench: &Bench,
    title: &str,
    deployments: [&Deployment; 2],
    small: &str,
    words: &[&str],
) -> Result<Line> {
    let times = alternate(bench.rounds() * 3, &mut { deployments }, |it| Ok(it.run(words)?.0))?;
    let [large, less] = pair(times)?;
    let name = words
        .iter()
        .take_while(|word| word.bytes().all(|it| it.is_ascii_lowercase()) && **word != AGENT);
    Ok(Line::against(
        format!("{title}: `belay {}`", name.copied().collect::<Vec<_>>().join(" ")),
        Unit::Seconds,
        large,
        (small, less),
    ))
}

/// The median time of some calls over MCP, in a large deployment against a small one.
fn calls(
    bench: &Bench,
    title: &str,
    sides: [(&Deployment, &[Exchange]); 2],
    small: &str,
) -> Result<Line> {
    let mut sides = sides
        .into_iter()
        .map(|(it, calls)| Ok((it.serve()?, calls)))
        .collect::<Result<Vec<_>>>()?;
    let [large, less] = pair(alternate(bench.rounds(), &mut sides, |(client, calls)| {
        Ok(median(&client.latencies(calls)?))
    })?)?;
    Ok(Line::against(title, Unit::Seconds, large, (small, less)))
}

pub fn config_lines(
    bench: &Bench,
    title: &str,
    small: &str,
    [large, less]: [&Deployment; 2],
) -> Result<Vec<Line>> {
    let echo = echoes("echo_echo", bench.size(1000, 20));
    Ok(vec![
        calls(bench, &format!("{title}: echo"), [(large, &echo), (less, &echo)], small)?,
        command(
            bench,
            title,
            [large, less],
            small,
            &["call", AGENT, "echo_echo", r#"{"text": "hi"}"#],
        )?,
    ])
}

pub fn inputs(bench: &Bench) -> Result<Vec<Line>> {
    let plain = Deployment::with_echo(bench, "")?;
    let sized = |bytes: usize| {
        let text = |number: usize| format!("{number:08}").repeat(bytes / 8);
        (0..10)
            .map(|number| {
                Exchange::new(
                    "echo_echo",
                    json!({ "text": text(number) }),
                    Some(text(number).into()),
                )
            })
            .collect::<Vec<_>>()
    };
    let mut lines = vec![calls(
        bench,
        "echo of 1 MiB",
        [(&plain, &sized(1 << 20)), (&plain, &sized((1 << 20) / 10))],
        "of a tenth",
    )?];

    let with_plugins = |count: usize| {
        let names: Vec<_> =
            (1..count).map(|number| format!("echo{number}")).chain(["echo".to_owned()]).collect();
        let plugins: Vec<_> =
            names.iter().map(|name| (name.as_str(), Source::Bytes(belay_plugins::ECHO))).collect();
        Deployment::new(bench, &plugins, "", "")
    };
    lines.extend(config_lines(
        bench,
        "200 plugins",
        "with 20",
        [&with_plugins(200)?, &with_plugins(20)?],
    )?);

    let with_rules = |count: usize| {
        let rule = |number| {
            format!(
                "[[rules]]\ntool = \"echo_echo\"\nwhen = [{{ arg = \"/text\", equals = \"word {number}\" }}]\naction = \"block\"\n"
            )
        };
        Deployment::with_echo(bench, &(0..count).map(rule).collect::<String>())
    };
    let (many, few) = (with_rules(1000)?, with_rules(100)?);
    let echo = echoes("echo_echo", bench.size(1000, 20));
    lines.push(calls(bench, "1,000 rules: echo", [(&many, &echo), (&few, &echo)], "with 100")?);
    lines.push(command(bench, "1,000 rules", [&many, &few], "with 100", &["check"])?);

    let with_files = |count: usize| {
        let deployment = Deployment::with_files(bench)?;
        for number in 0..count {
            let folder = deployment.work().join(format!("d{}", number / 100));
            std::fs::create_dir_all(&folder)?;
            std::fs::write(
                folder.join(format!("f{number}.txt")),
                format!("line {number}\n").repeat(20),
            )?;
        }
        Ok::<_, anyhow::Error>(deployment)
    };
    let (count, search) = (
        bench.size(100_000, 1000),
        [Exchange::new("files_search", json!({ "pattern": "line 77$" }), None)],
    );
    let sides = [(&with_files(count)?, &search[..]), (&with_files(count / 10)?, &search[..])];
    lines.push(calls(bench, &format!("a regex search of {count} files"), sides, "of a tenth")?);
    Ok(lines)
}
