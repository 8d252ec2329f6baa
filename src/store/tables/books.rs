//! The rows that every task changes. A transaction with the exclusive lock reads them once, and writes them once.

use std::collections::BTreeMap;

use futures::{future::try_join_all, try_join};
use jiff::{Timestamp, civil::Date};

use super::{postings::Postings, unposted};
use crate::{
    accounting::{Attribution, Call, Charges, DailySpend, Spend, Totals, utc_day},
    bundle::{Opening, fingerprint},
    store::{
        Result,
        engine::{
            database::Database,
            values::{Row, integer, json, text, time},
        },
    },
};

pub struct Books {
    row: Row,
    /// Each is parsed when it is first needed, and then written back.
    totals: Option<Totals>,
    charges: Option<Charges>,
    pub opening: Option<Opening>,
    /// What to add, by day, model and caller.
    rollups: BTreeMap<(Date, String, String), Spend>,
    pub daily: BTreeMap<(Date, String, Attribution), Spend>,
    /// What to add, by caller and final state.
    tallies: BTreeMap<(String, String), i64>,
}

impl Books {
    /// With all that replicas have yet to post, and the database's time.
    pub async fn read(db: &Database) -> Result<(Self, Timestamp)> {
        let ((mut books, now), unposted) = try_join!(Self::read_posted(db), unposted::read(db))?;
        unposted.iter().try_for_each(|postings| books.post(postings))?;
        Ok((books, now))
    }

    pub async fn read_posted(db: &Database) -> Result<(Self, Timestamp)> {
        let select = "SELECT id, opened_us, opening, totals, meters, tabs, revision FROM store, meters";
        let (row, now) = try_join!(db.only_row(select, &[]), db.now())?;
        let books = Self {
            row,
            totals: None,
            charges: None,
            opening: None,
            rollups: BTreeMap::new(),
            daily: BTreeMap::new(),
            tallies: BTreeMap::new(),
        };
        Ok((books, now))
    }

    pub fn last_opening(&self) -> Result<Option<Opening>> {
        self.row.json(2)
    }

    pub fn id(&self) -> Result<&str> {
        self.row.text(0)
    }

    pub fn opened_at(&self) -> Result<Timestamp> {
        self.row.time(1)
    }

    /// That of this transaction's opening, if it notes one.
    pub fn latest_opened_at(&self) -> Result<Timestamp> {
        self.opening
            .as_ref()
            .map_or(self.opened_at(), |opening| Ok(opening.at))
    }

    pub fn revision(&self) -> Result<u64> {
        Ok(self.row.integer(6)? as u64)
    }

    /// Whether the store was last opened by a release that keeps no daily rows or tallies.
    pub fn was_opened_by_first_format(&self) -> Result<bool> {
        Ok(self.last_opening()?.map(|opening| opening.at) != Some(self.opened_at()?))
    }

    pub fn totals(&mut self) -> Result<&mut Totals> {
        Ok(match &mut self.totals {
            Some(totals) => totals,
            unread => unread.insert(self.row.json(3)?),
        })
    }

    pub fn charges(&mut self) -> Result<&mut Charges> {
        Ok(match &mut self.charges {
            Some(charges) => charges,
            unread => unread.insert(Charges {
                own: self.row.json(4)?,
                budget_accounts: self.row.json(5)?,
            }),
        })
    }

    pub fn post(&mut self, postings: &Postings) -> Result<()> {
        if postings.changes_charges() {
            postings.post_charges(self.charges()?);
        }
        if postings.changes_totals() {
            postings.post_tasks(self.totals()?);
        }
        for (caller, state, change) in postings.tallies() {
            *self.tallies.entry((caller.into(), state.into())).or_default() += change;
        }
        postings
            .bookings()
            .try_for_each(|(caller, call)| self.record(caller, call))
    }

    fn record(&mut self, caller: &str, call: &Call) -> Result<()> {
        let day = utc_day(call.opened_at);
        let spent = &call.spent;
        let totals = self.totals()?;
        let model = totals.usage.name_for(&spent.model).to_owned();
        totals.record_call(call);
        self.rollups
            .entry((day, model.clone(), caller.into()))
            .or_default()
            .add(&spent.spend);
        if !call.is_booked_elsewhere() {
            let row = self
                .daily
                .entry((day, model, Attribution::clone(&call.attribution)));
            row.or_default().add(&call.daily_spend());
        }
        Ok(())
    }

    pub async fn write(mut self, db: &Database) -> Result<()> {
        for ((caller, state), change) in &self.tallies {
            let upsert = "INSERT INTO tallies (caller, state, tasks) VALUES (?1, ?2, ?3)
                ON CONFLICT (caller, state) DO UPDATE SET tasks = tallies.tasks + ?3";
            db.defer(upsert, [text(caller), text(state), integer(*change)])?;
        }
        if self.totals.is_none() && self.charges.is_none() {
            return Ok(());
        }
        // An opening keeps it rising across a restore. Each daily row has a revision of its own.
        let opened_at = self.latest_opened_at()?;
        let first = (self.row.integer(6)? + 1).max(opened_at.as_microsecond()) as u64;
        let revision = first + self.daily.len() as u64;
        let daily = std::mem::take(&mut self.daily).into_iter().zip(first..).map(
            |(((day, model, attribution), spend), revision)| {
                let at_opening = Spend::default();
                add_daily(
                    db,
                    DailySpend {
                        day,
                        model,
                        attribution,
                        spend,
                        opened_at,
                        at_opening,
                        revision_at_opening: 0,
                        revision,
                    },
                )
            },
        );
        let rollups = self.rollups.iter().map(|(key, spend)| add_rollup(db, key, spend));
        try_join!(try_join_all(daily), try_join_all(rollups))?;
        self.write_rows(db, revision)
    }

    fn write_rows(&self, db: &Database, revision: u64) -> Result<()> {
        match &self.charges {
            Some(Charges { own, budget_accounts }) => db.defer(
                "UPDATE meters SET revision = ?1, meters = ?2, tabs = ?3",
                [integer(revision), json(own), json(budget_accounts)],
            )?,
            None => db.defer("UPDATE meters SET revision = ?1", [integer(revision)])?,
        }
        if let Some(totals) = &self.totals {
            db.defer("UPDATE store SET totals = ?1", [json(totals)])?;
        }
        if let Some(opening) = &self.opening {
            db.defer(
                "UPDATE store SET opened_us = ?1, opening = ?2",
                [time(opening.at), json(opening)],
            )?;
        }
        Ok(())
    }
}

async fn add_rollup(
    db: &Database,
    (day, model, caller): &(Date, String, String),
    more: &Spend,
) -> Result<()> {
    let day = day.to_string();
    let select = "SELECT spend FROM rollups WHERE day = ?1 AND model = ?2 AND caller = ?3";
    let mut spend: Spend = db
        .documents(select, &[text(&day), text(model), text(caller)])
        .await?
        .pop()
        .unwrap_or_default();
    spend.add(more);
    let upsert = "INSERT INTO rollups (day, model, caller, spend) VALUES (?1, ?2, ?3, ?4)
                  ON CONFLICT (day, model, caller) DO UPDATE SET spend = ?4";
    db.defer(upsert, [text(&day), text(model), text(caller), json(&spend)])
}

async fn add_daily(db: &Database, mut entry: DailySpend) -> Result<()> {
    let id =
        fingerprint(&serde_json::to_vec(&(entry.day, &entry.model, &entry.attribution)).unwrap_or_default());
    let known = db
        .documents::<DailySpend>("SELECT entry FROM daily WHERE id = ?1", &[text(&id)])
        .await?
        .pop();
    if let Some(known) = known {
        entry.spend.add(&known.spend);
        (entry.at_opening, entry.revision_at_opening) = match known.opened_at == entry.opened_at {
            true => (known.at_opening, known.revision_at_opening),
            false => (known.spend, known.revision),
        };
    }
    let upsert = "INSERT INTO daily (id, revision, entry) VALUES (?1, ?2, ?3)
                  ON CONFLICT (id) DO UPDATE SET revision = ?2, entry = ?3";
    db.defer(upsert, [text(&id), integer(entry.revision), json(&entry)])
}
