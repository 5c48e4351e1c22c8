use std::collections::BTreeSet;

use belay_policy::Action::{Allow, Ask, Block, Stop, Suggest};
use belay_policy::Class::{
    External, Financial, Irreversible, Privilege, ReadPrivate, ReadPublic, Write,
};
use belay_policy::Tier::{T0, T1, T2, T3};
use belay_policy::{Action, Class, Classes, Config, Effect, History, Question, Reason, Tier, Url};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use serde_json::{Value, json};

use crate::{REFUNDS, bind, bind_config, folder_with, policy, rules, seeded};

/// Each class's defaults and loosest answers from T0 to T3, written out apart from the code.
const TABLE: [(Class, [Action; 4], [Action; 4]); 7] = [
    (ReadPublic, [Allow; 4], [Allow; 4]),
    (ReadPrivate, [Allow; 4], [Allow; 4]),
    (Write, [Suggest, Ask, Allow, Allow], [Suggest, Ask, Allow, Allow]),
    (External, [Suggest, Ask, Ask, Allow], [Suggest, Ask, Allow, Allow]),
    (Financial, [Suggest, Ask, Ask, Ask], [Suggest, Ask, Allow, Allow]),
    (Irreversible, [Suggest, Ask, Ask, Ask], [Suggest, Ask, Ask, Allow]),
    (Privilege, [Block; 4], [Block; 4]),
];

const SMALL_REFUNDS: &str = "tool = 'pay_refund'; class = 'financial'; when = { arg = '/amount', at_most = 1000 }; action = 'allow'";

fn call<'a>(tier: Tier, tool: &'a str) -> Question<'a> {
    Question::new("support", tier, tool, &Value::Null)
}

fn post(url: &Url) -> Effect<'_> {
    Effect::Request { method: "POST", url }
}

fn url() -> Url {
    Url::parse("https://mail.example/send").unwrap()
}

#[test]
fn every_cell_has_its_default_whether_the_class_is_declared_or_observed() {
    let undeclared = policy("");
    for (class, defaults, _) in TABLE {
        let declared = policy(&format!("tools.mail_send.class = '{class}'"));
        for (tier, expected) in Tier::ALL.iter().zip(defaults) {
            let question = call(*tier, "mail_send");
            let seen = undeclared.decide(&question.showing(class.into(), Effect::Paths(&["/a"])));
            for decision in [declared.decide(&question), seen] {
                assert_eq!(
                    decision.to_string(),
                    format!("{expected}: the table says so for {class} at {tier}")
                );
            }
        }
    }
}

#[test]
fn every_cell_loosens_as_far_as_its_limit_and_tightens_to_anything() {
    let args = json!({"amount": "5"});
    for (class, defaults, loosest) in TABLE {
        for action in
            Action::ALL.iter().copied().filter(|action| class != Privilege || *action >= Block)
        {
            let rule = SMALL_REFUNDS.replace("'allow'", &format!("'{action}'"));
            let policy = policy(
                &format!("{REFUNDS}{}", rules(&[&rule])).replace("financial", class.as_str()),
            );
            for (at, tier) in Tier::ALL.iter().enumerate() {
                let expected =
                    if action >= defaults[at] { action } else { action.max(loosest[at]) };
                let decision =
                    policy.decide(&Question { args: &args, ..call(*tier, "pay_refund") });
                assert_eq!(decision.action, expected, "{action} for {class} at {tier}");
                assert_eq!(decision.rule().unwrap().number, 1);
            }
        }
    }
}

fn any_rule() -> impl Strategy<Value = String> {
    let tools = select(vec![
        "",
        "tool = '*'; ",
        "tool = 'pay_*'; ",
        "tool = 'pay_refund'; ",
        "tool = ['pay_refund', 'mail_*']; ",
    ]);
    let classes = subsequence(Class::ALL, 0..3).prop_map(|classes| match classes.is_empty() {
        true => String::new(),
        false => format!("class = {}; ", json!(classes)),
    });
    let conditions = select(vec![
        "",
        "when = { arg = '/amount', at_most = 20 }; ",
        "when = { arg = '/amount', above = 1 }; ",
        "when = { arg = '/order', at_most = 20 }; ",
        "when = { effect = 'paths', under = '/' }; ",
    ]);
    let actions = prop_oneof![3 => Just(Allow), 1 => select(Action::ALL)];
    (tools, classes, conditions, actions)
        .prop_map(|(tool, class, when, action)| format!("{tool}{class}{when}action = '{action}'"))
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn no_rule_loosens_past_the_table(written in prop::collection::vec(any_rule(), 1..5), has_budget: bool, amount in 0..40) {
        let base = format!(
            "[tools.pay_refund]\namount = '/amount'\n[plugins.unused]\nsource = 'x'\n{}",
            if has_budget { "[[budgets]]\nper = 'day'\nspend = 9\n" } else { "" }
        );
        let declaring = |class: Class| base.replace("amount = ", &format!("class = '{class}'\namount = "));
        let args = json!({"amount": amount, "order": "1"});
        for (class, defaults, loosest) in TABLE {
            let valid: Vec<&str> = written.iter().map(String::as_str).filter(|rule| bind(&(declaring(class) + &rules(&[rule]))).is_ok()).collect();
            let policy = policy(&(declaring(class) + &rules(&valid)));
            for (at, tier) in Tier::ALL.iter().enumerate() {
                for effect in [Effect::Unknown, Effect::None, Effect::Paths(&["/a"])] {
                    let decision = policy.decide(&Question { args: &args, effect, observed: class.into(), ..call(*tier, "pay_refund") });
                    prop_assert!(decision.action >= loosest[at], "{decision}");
                    if decision.action < defaults[at] {
                        let rule = valid[decision.rule().unwrap().number - 1];
                        prop_assert!(rule.contains("'pay_refund'") && rule.contains(class.as_str()), "{rule}");
                        prop_assert!(class != Financial || has_budget && amount <= 20 && rule.contains("'/amount', at_most"), "{rule}");
                    }
                }
            }
        }
    }
}

#[test]
fn a_rule_that_lacks_the_exact_tool_or_the_class_matches_but_does_not_loosen() {
    for rule in [
        "tool = 'mail_*'; class = 'external'; action = 'allow'",
        "tool = 'mail_send'; action = 'allow'",
    ] {
        let decision = policy(&rules(&[rule]))
            .decide(&call(T2, "mail_send").showing(External.into(), post(&url())));
        assert_eq!(
            decision.to_string(),
            "ask: the table says so for external at T2, and rule 1 (belay.toml:7) cannot loosen it"
        );
    }
}

#[test]
fn financial_is_not_loosened_without_both_a_ceiling_and_a_spend_budget() {
    // The class is only observed here, so bind has no declaration to refuse the rule by.
    let decide = |when: &str, budget: &str| {
        let rule = format!(
            "tool = 'pay_refund'; class = ['external', 'financial']; {when}action = 'allow'"
        );
        let policy =
            policy(&format!("tools.pay_refund.amount = '/amount'\n{budget}{}", rules(&[&rule])));
        let question = Question { args: &json!({"amount": "5"}), ..call(T3, "pay_refund") };
        policy.decide(&question.showing(Financial.into(), post(&url()))).action
    };
    let ceiling = "when = { arg = '/amount', at_most = 9 }; ";
    let budget = "[[budgets]]\nper = 'day'\nspend = 9\n";
    assert_eq!(
        [decide(ceiling, budget), decide(ceiling, ""), decide("", budget)],
        [Allow, Ask, Ask]
    );
}

#[test]
fn the_first_match_wins_and_is_named() {
    let policy = policy(&rules(&[
        "agent = 'strict'; action = 'stop'",
        "tool = 'mail_*'; action = 'block'",
        "action = 'ask'",
    ]));
    let decision = policy.decide(&call(T2, "mail_send"));
    assert_eq!(decision.to_string(), "block: rule 2 (belay.toml:10) says so for read-public");
    assert_eq!(json!(decision)["reason"]["rule"]["line"], 10);
}

#[test]
fn the_strictest_class_wins_and_the_gravest_breaks_a_tie() {
    let policy = policy("tools.mail_send.class = 'irreversible'");
    let at = |tier| {
        policy.decide(&call(tier, "mail_send").showing(Write.into(), Effect::Paths(&["/a"])))
    };
    assert_eq!((at(T2).action, at(T2).class), (Ask, Irreversible));
    assert_eq!((at(T1).action, at(T1).class), (Ask, Irreversible));
}

#[test]
fn a_read_is_decided_without_the_declared_classes() {
    let policy = policy("tools.files_write-file.class = 'privilege'");
    let read = call(T1, "files_write-file").showing(ReadPrivate.into(), Effect::Paths(&["/a"]));
    assert_eq!(policy.decide(&read).action, Allow);
    assert_eq!(policy.decide(&Question { only_observed: false, ..read }).action, Block);
}

#[test]
fn a_call_with_no_class_at_all_is_read_public() {
    let decision = policy("").decide(&call(T0, "pay_refund").ended(Classes::NONE));
    assert_eq!((decision.action, decision.class, decision.provisional), (Allow, ReadPublic, false));
}

#[test]
fn an_effect_request_is_never_merely_a_write() {
    let policy = policy("tools.mail_send.class = 'write'");
    for observed in [Classes::NONE, Write.into()] {
        let url = url();
        let decision =
            policy.decide(&Question { observed, effect: post(&url), ..call(T2, "mail_send") });
        assert_eq!((decision.action, decision.class), (Ask, External));
    }
}

#[test]
fn an_effect_that_is_shown_with_no_class_gets_one_and_a_read_stays_a_read() {
    let (policy, url) = (policy(""), url());
    let class =
        |observed, effect| policy.decide(&call(T1, "mail_send").showing(observed, effect)).class;
    assert_eq!(class(Classes::NONE, post(&url)), External);
    assert_eq!(class(Classes::NONE, Effect::Paths(&["/a"])), Write);
    assert_eq!(class(ReadPublic.into(), post(&url)), ReadPublic);
}

#[test]
fn an_agent_that_stops_when_unmatched_may_read_only_on_the_way_to_an_effect_with_a_rule() {
    let read = Question::new("strict", T2, "files_write-file", &Value::Null);
    let read = read.showing(ReadPrivate.into(), Effect::Paths(&["/in/a"]));
    let writes = "class = 'write'; when = { effect = 'paths', under = '/out' }; action = 'allow'";
    assert_eq!(policy(&rules(&[writes])).decide(&read).action, Allow);
    assert_eq!(policy("").decide(&read).action, Stop);
}

#[test]
fn a_rule_on_effects_that_cannot_match_the_call_does_not_let_it_start() {
    let allows = "context = 'night'; when = { effect = 'paths', under = '/out' }; action = 'allow'";
    let policy = policy(&rules(&[allows, "action = 'block'"]));
    let action =
        |context| policy.decide(&Question { context, ..call(T2, "files_write-file") }).action;
    assert_eq!((action(Some("night")), action(None)), (Allow, Block));
}

#[test]
fn only_a_write_at_t1_to_mounts_that_are_all_reviewed_waits_for_the_merge() {
    let config = b"name = 'acme'\nagents.support.tools = '*'\nplugins.files = { source = 'builtin:files', profile = 'p.toml' }";
    let mounts = b"mounts = [{ host = 'a', guest = '/a', access = 'write', review = 'merge' }, { host = 'b', guest = '/b', access = 'write' }]";
    let folder =
        folder_with(&[("belay.toml", config), ("p.toml", mounts), ("a/x", b""), ("b/x", b"")]);
    let policy = bind_config(Config::load(folder.path().join("belay.toml")).unwrap()).unwrap();
    let action = |tier, class: Class, paths| {
        policy
            .decide(&call(tier, "files_write-file").showing(class.into(), Effect::Paths(paths)))
            .action
    };
    assert_eq!(action(T1, Write, &["/a/x"]), Allow);
    assert_eq!(action(T0, Write, &["/a/x"]), Suggest);
    assert_eq!(action(T1, Irreversible, &["/a/x"]), Ask);
    for paths in [&["/a/x", "/b/x"][..], &["/elsewhere"], &[]] {
        assert_eq!(action(T1, Write, paths), Ask, "{paths:?}");
    }
}

#[test]
fn a_tool_declared_to_read_neither_writes_nor_sends() {
    let policy = policy("tools.mail_send.class = 'read-public'");
    assert!(
        policy.tool("mail_send").unwrap().read_only()
            && !policy.tool("pay_refund").unwrap().read_only()
    );
    let decide =
        |observed, effect| policy.decide(&call(T3, "mail_send").showing(observed, effect)).action;
    let url = url();
    assert_eq!(decide(Write.into(), Effect::Paths(&["/a"])), Block);
    assert_eq!(decide(External.into(), post(&url)), Block);
    assert_eq!(
        decide(
            Classes::of(ReadPublic).with(External),
            Effect::Request { method: "GET", url: &url }
        ),
        Allow
    );
}

#[test]
fn two_people_approve_above_the_threshold_at_every_tier() {
    let policy = policy(&format!("{REFUNDS}{}", rules(&[SMALL_REFUNDS])));
    let decide = |tier, amount: Value| {
        let decision = policy
            .decide(&Question { args: &json!({"amount": amount}), ..call(tier, "pay_refund") });
        (decision.action, decision.approvers)
    };
    assert_eq!(
        [T0, T1, T2, T3].map(|tier| decide(tier, json!("500.01"))),
        [(Suggest, 2), (Ask, 2), (Ask, 2), (Ask, 2)]
    );
    assert_eq!(
        [T0, T1, T2, T3].map(|tier| decide(tier, json!("500"))),
        [(Suggest, 1), (Ask, 1), (Allow, 0), (Allow, 0)]
    );
    assert_eq!(decide(T3, json!("lots")), (Ask, 2));
}

#[test]
fn a_negative_amount_is_under_every_ceiling_and_still_not_allowed() {
    let policy = policy(&format!(
        "{}{}",
        REFUNDS.replace("two_person_above = 500", ""),
        rules(&[SMALL_REFUNDS])
    ));
    assert_eq!(
        policy
            .decide(&Question { args: &json!({"amount": "-5"}), ..call(T2, "pay_refund") })
            .action,
        Ask
    );
}

#[test]
fn a_real_tool_off_the_list_stops_the_run_and_unknown_names_are_blocked() {
    let policy = policy(&rules(&["action = 'allow'"]));
    let decision = policy.decide(&Question { agent: "strict", ..call(T3, "pay_refund") });
    assert_eq!((decision.action, decision.provisional), (Stop, false));
    assert!(
        !policy.lists("strict", "pay_refund")
            && policy.lists("strict", "mail_send")
            && !policy.lists("support", "nothing")
    );
    assert_eq!(policy.decide(&call(T3, "nothing")).action, Block);
    assert_eq!(policy.decide(&Question { agent: "nobody", ..call(T3, "mail_send") }).action, Block);
}

#[test]
fn unmatched_stop_spares_the_reads_of_a_matched_write_and_nothing_else() {
    let writes = "tool = 'files_*'; class = 'write'; action = 'allow'";
    let only_writes = policy(&rules(&[writes]));
    let question = Question { agent: "strict", ..call(T2, "files_write-file") };
    let read = |path| question.showing(ReadPrivate.into(), Effect::Paths(path));
    assert_eq!(only_writes.decide(&question).action, Allow);
    assert_eq!(only_writes.decide(&read(&["/a"])).action, Allow);
    assert_eq!(
        only_writes.decide(&question.showing(Write.into(), Effect::Paths(&["/a"]))).action,
        Allow
    );
    assert_eq!(only_writes.decide(&question.ended(ReadPrivate.into())).action, Stop);
    assert!(matches!(
        only_writes.decide(&Question { tool: "mail_send", ..question }).reason,
        Reason::Unmatched { .. }
    ));

    let scoped = policy(&rules(&[
        writes,
        "class = 'read-private'; when = { effect = 'paths', under = '/open' }; action = 'allow'",
    ]));
    assert_eq!(scoped.decide(&read(&["/open/a"])).action, Allow);
    assert_eq!(scoped.decide(&read(&["/secret"])).action, Stop);
}

#[test]
fn a_rule_with_a_context_or_after_matches_only_such_runs() {
    let policy = policy(&rules(&[
        "context = 'client-*'; action = 'block'",
        "tool = 'mail_send'; after = 'files_*'; action = 'stop'",
    ]));
    let decide = |context, called: &[&str]| {
        let called: BTreeSet<String> = called.iter().map(|tool| (*tool).to_owned()).collect();
        policy
            .decide(&Question {
                context,
                history: History { called: &called, ..History::default() },
                ..call(T2, "mail_send")
            })
            .action
    };
    assert_eq!(
        [Some("client-chat"), Some("team"), None].map(|context| decide(context, &[])),
        [Block, Allow, Allow]
    );
    assert_eq!([decide(None, &["files_read-file"]), decide(None, &["pay_refund"])], [Stop, Allow]);
}

#[test]
fn a_call_in_doubt_counts_only_for_a_rule_that_tightens() {
    let policy = policy(&rules(&[
        "tool = 'mail_send'; class = 'external'; after = 'pay_refund'; action = 'allow'",
        "tool = 'mail_send'; after = 'files_*'; action = 'block'",
        "tool = 'pay_refund'; after = 'files_*'; action = 'ask'",
        "tool = 'pay_refund'; action = 'block'",
    ]));
    let decide = |history| {
        let question = Question { history, ..call(T2, "mail_send") };
        policy.decide(&question.showing(External.into(), Effect::None)).action
    };
    let [pay, read] = ["pay_refund", "files_read-file"].map(|tool| BTreeSet::from([tool.into()]));
    assert_eq!(decide(History { called: &pay, ..History::default() }), Allow);
    assert_eq!(decide(History { in_doubt: &pay, ..History::default() }), Ask);
    assert_eq!(decide(History { in_doubt: &read, ..History::default() }), Block);
    let refund = |history| policy.decide(&Question { history, ..call(T2, "pay_refund") }).action;
    assert_eq!(refund(History { called: &read, ..History::default() }), Ask);
    assert_eq!(refund(History { in_doubt: &read, ..History::default() }), Block);
}

#[test]
fn taint_turns_an_outward_allow_into_ask_unless_its_rule_has_conditions() {
    let decide = |lines: &[&str], class: Class, effect| {
        let question = Question {
            history: History { tainted: true, ..History::default() },
            ..call(T3, "mail_send")
        };
        policy(&rules(lines)).decide(&question.showing(class.into(), effect)).action
    };
    let (rule, url) = ("tool = 'mail_send'; class = 'external'; action = 'allow'", url());
    assert_eq!(decide(&[], External, post(&url)), Ask);
    assert_eq!(decide(&[rule], External, post(&url)), Ask);
    assert_eq!(
        decide(
            &[&format!("{rule}; when = {{ effect = 'url', host = 'mail.example' }}")],
            External,
            post(&url)
        ),
        Allow
    );
    assert_eq!(decide(&[], Write, Effect::Paths(&["/a"])), Allow);
}

#[test]
fn a_call_is_refused_before_it_runs_only_if_no_effect_could_do_better() {
    let before = |lines: &[&str]| {
        let decision = policy(&rules(lines)).decide(&call(T2, "files_write-file"));
        (decision.action, decision.provisional)
    };
    let inside = "when = { effect = 'paths', under = '/open' }";
    assert_eq!(before(&["action = 'block'"]), (Block, false));
    assert_eq!(before(&["action = 'ask'"]), (Ask, false));
    assert_eq!(before(&["class = 'write'; action = 'block'"]), (Allow, true));
    assert_eq!(before(&["class = 'write'; action = 'allow'", "action = 'block'"]), (Allow, true));
    assert_eq!(before(&[&format!("{inside}; action = 'block'")]), (Allow, true));
    assert_eq!(
        before(&[&format!("{inside}; action = 'allow'"), "action = 'block'"]),
        (Allow, true)
    );
    assert_eq!(
        before(&["action = 'block'", &format!("{inside}; action = 'allow'")]),
        (Block, false)
    );
}

#[test]
fn reads_that_were_allowed_by_their_paths_are_not_refused_at_the_end() {
    let policy = policy(&rules(&[
        "when = { effect = 'paths', under = '/open' }; action = 'allow'",
        "action = 'block'",
    ]));
    let question = call(T2, "files_read-file");
    assert_eq!(
        policy.decide(&question.showing(ReadPrivate.into(), Effect::Paths(&["/closed"]))).action,
        Block
    );
    assert_eq!(policy.decide(&question.ended(ReadPrivate.into())).action, Allow);
    assert_eq!(policy.decide(&question.ended(Classes::NONE)).action, Block);
}
