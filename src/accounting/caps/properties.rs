use jiff::Timestamp;
use proptest::{prelude::*, test_runner::RngSeed};

use crate::accounting::*;

const NEW_YEAR: i64 = 1_798_761_600;

prop_compose! {
    fn call()(
        (input, output, reasoning) in (0..5000u64, 1..900u64, 0..900u64),
        model in 0..40u8,
        is_final in prop::bool::weighted(0.9),
        currency in prop::option::weighted(0.9, prop::sample::select(&["USD", "USD", "USD", "EUR"][..])),
        seconds in -200_000..200_000i64,
    ) -> Call {
        let tokens = Tokens {
            input_tokens: input,
            output_tokens: output,
            reasoning_tokens: reasoning,
            cached_input_tokens: input / 2,
            cache_write_tokens: input / 4,
            total_tokens: input + output + reasoning,
        };
        let pricing = currency.map(|currency| Pricing {
            currency: currency.into(),
            prices: Prices { input_per_million: Amount::scaled(3, 0), cached_input_per_million: Some(Amount::scaled(3, 1)), output_per_million: Amount::scaled(15, 0), ..Prices::default() },
            tiers: Vec::new(),
        });
        let mut call = Call::open(0, "configured", Charge::at_most(1000, 8000, pricing.as_ref()), Timestamp::constant(NEW_YEAR + seconds, 0));
        let reported = Reported { model: Some(format!("model-{model}")), ..Reported::of(tokens, is_final) };
        call.settle(Bill::Due(reported), pricing.as_ref(), None);
        call
    }
}

fn totals_of(calls: &[Call]) -> Totals {
    let mut totals = Totals::default();
    calls.iter().for_each(|call| totals.record_call(call));
    totals
}

fn headrooms(periods: &PeriodCaps, charges: &Charges, now: Timestamp) -> [Headroom<'static>; 2] {
    periods.headrooms(&charges.own.as_of(utc_day(now), None), None, now)
}

fn per_day(tokens: u64) -> PeriodCaps {
    PeriodCaps {
        per_day: Cap {
            tokens: Some(tokens),
            cost: None,
        },
        ..PeriodCaps::default()
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn models_sum_to_the_totals_and_the_totals_to_the_bill(calls in prop::collection::vec(call(), 0..80)) {
        let usage = totals_of(&calls).usage;
        let mut by_model = Spend::default();
        usage.models.iter().for_each(|model| by_model.add(&model.spend));
        prop_assert_eq!(&by_model, &usage.spend);
        let billed: u64 = calls.iter().map(|call| call.spent.spend.tokens.total_tokens).sum();
        prop_assert_eq!(usage.spend.tokens.total_tokens, billed);
        prop_assert!(usage.models.len() <= 33);
    }

    #[test]
    fn splitting_calls_between_stores_changes_nothing(calls in prop::collection::vec(call(), 1..25), cut in 0..25usize) {
        let (first, second) = calls.split_at(cut % calls.len());
        let stored = serde_json::to_string(&totals_of(second)).unwrap();
        let mut sum: Totals = serde_json::from_str(&stored).unwrap();
        sum.add(&totals_of(first));
        prop_assert_eq!(sum, totals_of(&calls));
    }

    #[test]
    fn a_cost_is_exact_only_when_every_call_was_reported_and_priced_alike(calls in prop::collection::vec(call(), 1..5)) {
        let costs: Vec<_> = calls.iter().map(|call| call.spent.spend.cost.as_ref()).collect();
        let Some(sum) = totals_of(&calls).usage.spend.cost else {
            prop_assert!(costs.iter().all(Option::is_none));
            return Ok(());
        };
        let all_known = calls.iter().all(|call| call.spent.spend.unreported_calls == 0)
            && costs.iter().all(|cost| cost.is_some_and(|cost| cost.currency == sum.currency));
        prop_assert_eq!(sum.source == CostSource::PricingTable, all_known);
    }

    /// Calls are opened and settled in any order, and each uses some of what it reserved.
    #[test]
    fn no_cap_is_passed_however_calls_overlap(
        (tokens, cents) in (0..60_000u64, 0..60u64),
        steps in prop::collection::vec((1..4000u64, 1..9000u64, any::<prop::sample::Index>(), 0..=100u64, any::<bool>()), 1..60),
    ) {
        let price = |units| Amount::scaled(units, 2);
        let pricing = Pricing {
            currency: "USD".into(),
            prices: Prices { input_per_million: price(300), cache_write_per_million: Some(price(375)), output_per_million: price(1500), ..Prices::default() },
            tiers: Vec::new(),
        };
        let periods = PeriodCaps {
            per_day: Cap { tokens: Some(tokens), cost: None },
            per_month: Cap { tokens: None, cost: Some(price(cents)) },
            ..PeriodCaps::default()
        };
        let now = Timestamp::constant(NEW_YEAR, 0);
        let mut period_charges = Charges::default();
        let mut running = Vec::new();
        let mut bill = Charge::default();
        for (input_tokens, max_tokens, which, percent, is_final) in steps {
            let reservation_request = ReservationRequest { input_tokens, max_tokens, pricing: Some(pricing.clone()), periods, now, ..ReservationRequest::default() };
            running.extend(reservation_request.reserve(&mut period_charges).map(|reservation| (input_tokens, reservation)));
            if percent % 3 == 0 || running.is_empty() {
                continue;
            }
            let (input_tokens, Reservation { mut call, max_tokens, .. }) = running.swap_remove(which.index(running.len()));
            let output_tokens = max_tokens * percent / 100;
            let used = Tokens { input_tokens, cache_write_tokens: input_tokens, output_tokens, total_tokens: input_tokens + output_tokens, ..Tokens::default() };
            bill = bill.plus(Charge { tokens: used.total_tokens, cost: pricing.cost(&used, 0).amount });
            let tokens = if is_final { used } else { Tokens::default() };
            call.settle(Bill::Due(Reported { tokens, is_final, ..Reported::default() }), Some(&pricing), None);
            period_charges.settle(&call);
            prop_assert!(periods.per_day.covers(bill) && periods.per_month.covers(bill));
        }
        let held = running.iter().fold(Charge::default(), |sum, (_, reservation)| sum.plus(reservation.call.reserved));
        prop_assert_eq!(headrooms(&periods, &period_charges, now)[0].held, held);
        let tomorrow = Timestamp::constant(NEW_YEAR + 86_400, 0);
        prop_assert_eq!(headrooms(&periods, &period_charges, tomorrow)[0].left(), periods.per_day);
    }

    /// The clock is off by some seconds or days for a while. The true day gets no more than its cap.
    #[test]
    fn a_clock_that_is_put_right_reopens_no_day(
        wrong in prop::sample::select(&[-400 * 86_400, -86_400, -10, 86_400, 40 * 86_400][..]),
        steps in prop::collection::vec(prop::bool::weighted(0.2), 1..120),
    ) {
        let mut charges = Charges::default();
        let mut billed_by_the_right_clock = 0;
        for is_wrong in steps {
            let now = Timestamp::constant(NEW_YEAR + 5 + if is_wrong { wrong } else { 0 }, 0);
            let reservation_request = ReservationRequest { input_tokens: 900, max_tokens: 100, periods: per_day(20_000), now, ..ReservationRequest::default() };
            let Ok(Reservation { mut call, .. }) = reservation_request.reserve(&mut charges) else { continue };
            call.settle(Bill::Due(Reported::of(Tokens::of(900, 100, 0), true)), None, None);
            charges.settle(&call);
            billed_by_the_right_clock += if is_wrong { 0 } else { 1000 };
            charges.own = serde_json::from_str(&serde_json::to_string(&charges.own).unwrap()).unwrap();
        }
        prop_assert!(billed_by_the_right_clock <= 20_000);
    }

    #[test]
    fn only_what_is_spent_refuses_a_call_or_lowers_its_limit(calls in 1..60usize, max_tokens in 100..9000u64) {
        let mut charges = Charges::default();
        let reservation_request = ReservationRequest { input_tokens: 300, max_tokens, periods: per_day(20_000), ..ReservationRequest::default() };
        for _ in 0..calls {
            match reservation_request.reserve(&mut charges) {
                Ok(reservation) => prop_assert_eq!(reservation.max_tokens, max_tokens),
                Err(shortfall) => prop_assert!(matches!(shortfall.remedy, Some(Remedy::Wait(_)))),
            }
        }
        prop_assert!(headrooms(&reservation_request.periods, &charges, reservation_request.now)[0].held.tokens <= 20_000);
    }

    #[test]
    fn grants_leave_the_parent_its_next_input_and_about_a_quarter(left in 0..1_000_000u64, next in 0..50_000u64, children in 1..20u64) {
        let remainder = Cap { tokens: Some(left), cost: None };
        let granted = remainder.grant(Charge::at_most(next, 0, None), children).whole().tokens * children;
        prop_assert!(granted <= left.saturating_sub(next));
        prop_assert!(left - granted <= next + left / 4 + children);
    }

    #[test]
    fn periods_hold_the_calls_opened_in_them(calls in prop::collection::vec(call(), 0..25)) {
        let now = Timestamp::constant(NEW_YEAR + 200_000, 0);
        let totals = totals_of(&calls).as_of(now);
        let since = |second: i64| -> u64 {
            let inside = calls.iter().filter(|call| call.opened_at.as_second() >= second);
            inside.map(|call| call.spent.spend.tokens.total_tokens).sum()
        };
        let shown = |period: Option<PeriodSpend>| period.map_or(0, |period| period.spend.tokens.total_tokens);
        prop_assert_eq!(shown(totals.today), since(NEW_YEAR + 2 * 86_400));
        prop_assert_eq!(shown(totals.this_month), since(NEW_YEAR));
    }
}
