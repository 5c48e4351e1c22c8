//! The edges of a budget's sums. They are the same on either database.

use std::time::Duration;

use belay_ledger::*;

use crate::fixture::*;

const SECOND: Duration = Duration::from_secs(1);

fn spend_cap(window: Window, limit: &str) -> Cap {
    cap(window, Limit::Amount(Quantity::Spend, money(limit)))
}

fn wait(refused: Result<(), Vec<Exceeded>>) -> Option<Duration> {
    refused.unwrap_err()[0].retry_after
}

#[test]
fn money_is_exact_both_ways() {
    for (text, units) in [("0", 0), ("0.000000000001", 1), ("12.5", 12_500_000_000_000)] {
        assert_eq!((money(text), money_from_units(units).to_string()), (units, text.to_owned()));
    }
    let amounts = Amounts::of(Quantity::Spend, money("1.5")).with(Quantity::Calls, 7u8);
    let text = serde_json::to_string(&amounts).unwrap();
    assert_eq!(text, r#"{"spend":"1.5","calls":7}"#);
    assert_eq!(serde_json::from_str::<Amounts>(&text).unwrap(), amounts);
    assert!(!amounts.is_empty() && Amounts::default().is_empty());
}

#[test]
fn a_count_that_falls_back_to_zero_is_as_if_never_made() {
    let (one, mut sum) = (Amounts::of(Quantity::Calls, 1u8), Amounts::default());
    sum += &one;
    assert_ne!(sum, Amounts::default());
    sum -= &one;
    assert_eq!((sum, sum.is_empty()), (Amounts::default(), true));
}

#[test]
fn an_advance_is_a_small_share_of_what_is_left_after_the_need() {
    let (place, caps) =
        (Place::on_sqlite(), [cap(Window::Day, Limit::Amount(Quantity::Time, 740))]);
    let granted = |need: u16, advance: u16| {
        let [need, advance] = [need, advance].map(|count| Amounts::of(Quantity::Time, count));
        let wish = Wish { need, advance, ..Wish::default() };
        place.open().read(|book| book.claim(&caps, "run", &wish)).unwrap().unwrap().amounts
            [Quantity::Time]
    };
    assert_eq!(
        [granted(100, 500), granted(100, 3), granted(0, 500), granted(740, 500)],
        [110, 103, 11, 740]
    );
}

#[test]
fn what_is_reserved_is_not_left_and_frees_soon() {
    let (place, caps) = (Place::on_sqlite(), [spend_cap(Window::Day, "10")]);
    let ledger = place.open();
    call(&ledger, &caps, &spending("3")).unwrap();
    start(&ledger, &caps, &spending("5")).unwrap();
    assert_eq!(meter(&place.open(), &caps[0]).left(), money("2"));
    assert_eq!(wait(call(&ledger, &caps, &spending("7"))), Some(SECOND));
    assert_eq!(wait(call(&ledger, &caps, &spending("8"))), Some(DAY));
}

#[test]
fn a_tool_that_is_excepted_does_not_count() {
    let place = Place::on_sqlite();
    let (ledger, wish) = (place.open(), spending("1"));
    for tool in ["shop_buy", "shop_sell", "shop_sell"] {
        let begin = || ledger.write(|book| start_in(book, ["here", "run", tool], &[], &wish));
        settle(&ledger, begin().unwrap().unwrap(), wish.need);
        begin().unwrap().unwrap();
    }
    let cap = Cap { except: vec!["shop_sell".into()], ..spend_cap(Window::Day, "9") };
    assert_eq!(
        meter(&ledger, &cap),
        Meter { used: money("1"), reserved: money("1"), limit: money("9") }
    );
}

#[test]
fn a_limit_binds_only_a_wish_for_what_it_counts() {
    let place = Place::on_sqlite();
    let (ledger, rate) = (place.open(), Limit::Rate { of: Quantity::Calls, count: 0, per: MINUTE });
    let scope = Limit::Distinct { of: "to".into(), most: 0 };
    let marked =
        |of: &str| Wish { marks: vec![Mark { of: of.into(), value: "a".into() }], ..spending("0") };
    for limit in [Limit::AtOnce(0), rate, scope, Limit::Amount(Quantity::Calls, 0)] {
        let caps = [cap(Window::Day, limit)];
        assert_eq!(wait(call(&ledger, &caps, &marked("to"))), None);
        call(&ledger, &caps, &Wish { need: Amounts::default(), ..marked("other") }).unwrap();
    }
}

#[test]
fn a_meter_gives_the_limit_of_every_kind_of_budget() {
    let (place, rate) =
        (Place::on_sqlite(), Limit::Rate { of: Quantity::Calls, count: 5, per: MINUTE });
    let (ledger, caps) =
        (place.open(), [cap(Window::Day, rate), cap(Window::Total, Limit::AtOnce(1))]);
    call(&ledger, &caps, &spending("0")).unwrap();
    start(&ledger, &caps, &spending("0")).unwrap();
    assert_eq!(meter(&ledger, &caps[0]).limit, 5);
    assert_eq!(meter(&ledger, &caps[1]), Meter { used: 0, reserved: 1, limit: 1 });
    assert_eq!(wait(call(&ledger, &caps, &spending("0"))), Some(SECOND));
}

#[test]
fn a_rate_for_each_run_is_counted_apart() {
    let (place, rate) =
        (Place::on_sqlite(), Limit::Rate { of: Quantity::Calls, count: 1, per: MINUTE });
    let (ledger, wish) = (place.open(), spending("0"));
    let caps = [cap(Window::Run, rate)];
    let fits = ["run", "other", "run"].map(|run| {
        ledger
            .write(|book| start_in(book, ["here", run, "shop_buy"], &caps, &wish))
            .unwrap()
            .is_ok()
    });
    assert_eq!(fits, [true, true, false]);
}

#[test]
fn a_scope_frees_when_enough_of_its_values_have_left() {
    let place = Place::on_sqlite();
    let ledger = place.open();
    let mail = |most, to: &[&str]| {
        let marks = to.iter().map(|to| Mark { of: "to".into(), value: (*to).into() }).collect();
        let caps = [cap(Window::Hour, Limit::Distinct { of: "to".into(), most })];
        call(&ledger, &caps, &Wish { marks, ..spending("0") })
    };
    for to in ["a", "b", "c"] {
        mail(3, &[to]).unwrap();
        place.pass(MINUTE);
    }
    assert_eq!(wait(mail(3, &["d", "e"])), Some(HOUR - MINUTE * 2));
    assert_eq!(wait(mail(3, &["a", "d"])), Some(HOUR - MINUTE * 2));
    // The budget was lowered, and a value that it has already counted is nothing new.
    mail(1, &["c"]).unwrap();
}

#[test]
fn use_leaves_each_window_at_most_a_sixtieth_late_and_never_early() {
    let windows = [
        (Window::Minute, MINUTE),
        (Window::Hour, HOUR),
        (Window::Day, DAY),
        (Window::Month, DAY * 30),
    ];
    for (window, length) in windows {
        let micros = length.as_micros() as i64;
        assert_eq!((window.length(), Window::reaching(micros)), (Some(micros), window));
        let (place, caps) = (Place::on_sqlite(), [spend_cap(window, "7")]);
        let ledger = place.open();
        // The first two share a bucket, and the third is just too late for it.
        for amount in ["1", "2", "4"] {
            call(&ledger, &caps, &spending(amount)).unwrap();
            place.pass(length / 120);
        }
        let used = [length - length / 40, length / 120, length / 120].map(|time| {
            place.pass(time);
            meter(&ledger, &caps[0]).used / money("1")
        });
        assert_eq!(used, [7, 4, 0], "{window:?}");
    }
}
