//! The deployment's own cases: a call, with what must come of it.

use belay_policy::{Action, Case, Class, Classes, Effect, History, Policy, Question};
use belay_sandbox::Replay;

use super::compare::outcome_text;
use super::rehearse::{Behaviour, Scene, Step};
use super::report::changed_lines;
use crate::trust::tape::Response;

pub(super) fn responses(case: &Case) -> Vec<Response> {
    let response = |(status, body): &(u16, String)| Response {
        status: *status,
        body: body.clone().into_bytes(),
        ..Response::default()
    };
    case.responses.iter().map(response).collect()
}

/// The strictest answer that any step of a call gets in a new run, and the reason for it.
fn decision(
    policy: &Policy,
    call: Question<'_>,
    scene: &Scene<'_>,
    did: &Behaviour,
) -> (Action, String) {
    let (profile, mut history) = (&scene.tool.plugin.profile, call.history);
    let (mut reads, mut has_effect) = (Classes::NONE, false);
    let mut refused = !did.denied.is_empty();
    let mut decisions = vec![policy.decide(&call)];
    decisions.retain(|first| !first.provisional && first.action.refuses());
    let mut decide = |history, classes, effect: Effect<'_>| {
        decisions.push(policy.decide(&Question { history, ..call }.showing(classes, effect)));
    };
    for step in &did.steps {
        match step {
            Step::Read { mount, path, content } => {
                let Some(mount) = profile.mounts.get(*mount) else { continue };
                if *content {
                    decide(history, mount.read_class().into(), Effect::Paths(&[path]));
                    reads.insert(mount.read_class());
                    history.tainted |= !mount.trusted;
                }
                history.private |= mount.private;
            }
            Step::Request(request) => {
                let (method, has_body) = (request.method.as_str(), !request.body.is_empty());
                let Ok(granted) = profile.grant(call.tool, method, &request.url, has_body) else {
                    refused = true;
                    continue;
                };
                let classes = granted.entry.classes(method, has_body, &history);
                decide(history, classes, Effect::Request { method, url: &granted.url });
                has_effect |= classes.has_effect();
                reads |= classes.iter().filter(|class| class.is_read()).collect::<Classes>();
                history.tainted |= !granted.entry.trusted;
                history.private |= granted.entry.private;
            }
            Step::Cost(_) => {}
        }
    }
    let mut paths: Vec<&str> = did.changed.keys().map(String::as_str).collect();
    if policy.tool(call.tool).is_some_and(belay_policy::Tool::has_rules_on_effects) {
        for (mount, from, to) in &did.renamed {
            let Some(mount) = profile.mounts.get(*mount) else { continue };
            decide(history, mount.read_class().into(), Effect::Paths(&[from]));
            paths.extend([from.as_str(), to]);
        }
    }
    if !did.changed.is_empty() {
        decide(history, Class::Write.into(), Effect::Paths(&paths));
    } else if !has_effect {
        decisions.push(policy.decide(&Question { history, ..call }.ended(reads)));
    }
    let by_profile =
        (refused && did.outcome.is_err()).then(|| (Action::Block, "the profile".to_owned()));
    let by_policy = decisions.iter().map(|it| (it.action, it.because().to_string()));
    by_policy
        .chain(by_profile)
        .max_by_key(|(action, _)| *action)
        .unwrap_or((Action::Allow, String::new()))
}

/// Runs a case, and says each way in which it falls short.
pub(super) async fn shortfalls(
    policy: &Policy,
    agent: &str,
    case: &Case,
    scene: &Scene<'_>,
) -> Vec<String> {
    let arguments = scene.tool.function().decode(case.args.clone()).map_err(|it| it.to_string());
    let played = scene.play(&scene.tool.plugin.code, &Replay::default()).await;
    let (arguments, did) = match arguments.and_then(|arguments| Ok((arguments, played?))) {
        Ok(both) => both,
        Err(why) => return vec![format!("it cannot be run: {why}")],
    };
    let call = Question {
        context: case.context.as_deref(),
        history: History { pinned: &case.pinned, ..History::default() },
        ..Question::new(agent, case.tier, &case.tool, arguments.json())
    };
    let mut lines = Vec::new();
    let ((action, because), gave) =
        (decision(policy, call, scene, &did), outcome_text(&did.outcome));
    if let Some(expected) = case.decision.filter(|expected| *expected != action) {
        lines.push(format!("at {} it gets {action}, by {because}, and not {expected}", case.tier));
    }
    let result = did.outcome.as_ref().ok().and_then(|value| value.get("result"));
    if let Some(expected) = case.result.as_ref().filter(|expected| Some(*expected) != result) {
        lines.push("it gives another result".to_owned());
        lines.extend(changed_lines(
            &outcome_text(&Ok(serde_json::json!({ "result": expected }))),
            &gave,
        ));
    }
    if let Some(expected) = case.error.as_ref().filter(|it| result.is_some() || !gave.contains(*it))
    {
        lines.push(format!("it gives no error that holds {expected:?}, but: {gave}"));
    }
    if let Some(mut expected) = case.changes.clone() {
        expected.sort();
        let changed: Vec<_> = did.changed.into_keys().collect();
        if expected != changed {
            lines.push("it changes other paths".to_owned());
            lines.extend(changed_lines(&expected.join("\n"), &changed.join("\n")));
        }
    }
    if did.unanswered && !lines.is_empty() {
        lines.push("one of its requests had no answer; give it one in `responses`".to_owned());
    }
    lines
}
