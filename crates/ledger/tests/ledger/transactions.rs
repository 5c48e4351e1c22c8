use std::sync::Arc;

use belay_ledger::*;

use crate::fixture::*;

#[tokio::test(flavor = "multi_thread")]
async fn fifty_racing_calls_for_a_budget_of_ten_run_exactly_ten() {
    for place in Place::each() {
        let ledgers: Vec<_> = (0..4).map(|_| Arc::new(place.open())).collect();
        let mut calls = tokio::task::JoinSet::new();
        for ledger in ledgers.iter().cycle().take(50) {
            let ledger = ledger.clone();
            let caps = [cap(Window::Day, Limit::Amount(Quantity::Spend, money("10")))];
            let work =
                move |book: &mut Book<'_>| start_in(book, ["p", "run", "t"], &caps, &spending("1"));
            calls.spawn(
                async move { ledger.submit_in(lanes(), || false, work).await.unwrap().is_ok() },
            );
        }
        assert_eq!(calls.join_all().await.into_iter().filter(|ran| *ran).count(), 10);
    }
}

#[test]
fn handles_agree_across_many_snapshots() {
    for place in Place::each() {
        let caps = [cap(Window::Total, Limit::Amount(Quantity::Calls, 9999))];
        let (idle, busy) = (place.open(), [place.open(), place.open()]);
        assert_eq!(meter(&idle, &caps[0]).used, 0);
        for n in 0..2500 {
            call(&busy[n / 7 % 2], &caps, &spending("0")).unwrap();
        }
        for ledger in busy.iter().chain([&idle, &place.open()]) {
            assert_eq!(meter(ledger, &caps[0]), Meter { used: 2500, reserved: 0, limit: 9999 });
        }
    }
}

#[test]
fn a_failed_transaction_leaves_nothing_behind() {
    for place in Place::each() {
        let caps = [cap(Window::Day, Limit::Amount(Quantity::Calls, 1))];
        let ledger = place.open();
        let failed = ledger.write(|book| {
            start_in(book, ["p", "run", "t"], &caps, &spending("0"))?.unwrap();
            Err::<(), _>(LedgerError::Database("disk full".into()))
        });
        assert!(failed.is_err());
        call(&ledger, &caps, &spending("0")).unwrap();
    }
}

#[test]
fn a_transaction_reads_back_its_own_records_and_keeps_all_or_none_however_many() {
    for place in Place::each() {
        let (ledger, mut kept) = (place.open(), 1);
        for (count, fails) in (1..20).flat_map(|count| [(count, false), (count, true)]) {
            let written = ledger.write(|book| {
                let first = book.last_seq() + 1;
                for _ in 0..count {
                    book.append(Event::Expired { approval: "a".into() })?;
                }
                if count % 3 == 0 && book.node().is_none() {
                    assert!(book.entry(first + count - 1)?.is_some());
                }
                if fails { Err(LedgerError::Database("disk full".into())) } else { Ok(()) }
            });
            kept += written.map_or(0, |()| count);
            assert_eq!(place.open().read(|book| Ok(book.records())).unwrap(), kept);
        }
    }
}

#[tokio::test]
async fn work_that_gave_up_on_a_locked_ledger_never_runs_later() {
    let place = Place::on_sqlite();
    let (ledger, other) = (Arc::new(place.open()), place.database());
    other.execute_batch("BEGIN IMMEDIATE").unwrap();
    let refused = ledger.submit_in(
        lanes(),
        || true,
        |book| start_in(book, ["p", "run", "t"], &[], &spending("1")),
    );
    assert!(matches!(refused.await, Err(LedgerError::Busy)));
    assert!(matches!(ledger.write_unless(|_| true, |_| Ok(())), Err(LedgerError::Busy)));
    other.execute_batch("ROLLBACK").unwrap();
    assert_eq!(ledger.submit_in(lanes(), || false, |book| Ok(book.last_seq())).await.unwrap(), 1);
}

#[test]
fn a_newer_format_is_refused() {
    for place in Place::each() {
        drop(place.open());
        place.sql(if place.fleet.is_some() {
            "UPDATE format SET version = 99"
        } else {
            "PRAGMA user_version = 99"
        });
        let error = place.try_open().err().unwrap();
        assert!(error.to_string().contains("upgrade belay"), "{error}");
    }
}
