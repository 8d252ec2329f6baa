//! What the operations of one commit share.

use std::{
    cell::{RefCell, RefMut},
    ops::Deref,
    time::Duration,
};

use jiff::Timestamp;
use tokio::sync::OnceCell;

use super::{
    books::Books,
    postings::Postings,
    replicas::LEASE,
    unposted::{self, Lease, SharedBooks},
};
use crate::{
    accounting::{Reservation, ReservationRequest, Shortfall},
    store::{
        Result,
        engine::database::{Database, Lock},
    },
};

/// The process that commits.
pub struct Replica<'a> {
    pub owner: &'a str,
    pub connected_for: Duration,
    /// The number of this attempt to commit.
    pub commits: u64,
    /// Once it is set, the replica no longer counts as alive.
    pub has_left: &'a std::cell::Cell<bool>,
}

/// An operation makes its checks before it writes. So only `Failed` and `Unreadable` leave work half
/// done, and that rolls the transaction back.
pub struct Transaction<'a> {
    db: &'a Database,
    replica: Replica<'a>,
    lock: Lock,
    /// It is read in the same round trip as the operations' first statements.
    head: OnceCell<(View, Timestamp)>,
    postings: RefCell<Postings>,
}

enum View {
    Shared(RefCell<SharedBooks>),
    Exclusive(Box<RefCell<Books>>),
}

impl<'a> Transaction<'a> {
    pub fn new(db: &'a Database, replica: Replica<'a>, lock: Lock) -> Self {
        Self {
            db,
            replica,
            lock,
            head: OnceCell::new(),
            postings: RefCell::default(),
        }
    }

    pub fn owner(&self) -> &str {
        self.replica.owner
    }

    pub fn replica(&self) -> &Replica<'a> {
        &self.replica
    }

    /// When it got its lock.
    pub async fn now(&self) -> Result<Timestamp> {
        Ok(self.head().await?.1)
    }

    pub async fn store_id(&self) -> Result<String> {
        match &self.head().await?.0 {
            View::Shared(books) => books.borrow().id().map(String::from),
            View::Exclusive(books) => books.borrow().id().map(String::from),
        }
    }

    pub fn postings(&self) -> RefMut<'_, Postings> {
        self.postings.borrow_mut()
    }

    /// With the transaction's own changes so far. It takes the exclusive lock.
    pub async fn books(&self) -> Result<RefMut<'_, Books>> {
        let View::Exclusive(books) = &self.head().await?.0 else {
            return Err(unposted::needs_exclusive_lock());
        };
        let mut books = books.borrow_mut();
        books.post(&self.postings.take())?;
        Ok(books)
    }

    /// Holds the call on the caps, as of the transaction's time.
    pub async fn reserve(
        &self,
        request: &ReservationRequest,
    ) -> Result<std::result::Result<Reservation, Shortfall>> {
        let (view, now) = self.head().await?;
        let request = ReservationRequest {
            now: *now,
            ..request.clone()
        };
        let View::Shared(books) = view else {
            return Ok(request.reserve(self.books().await?.charges()?));
        };
        let answer = books.borrow_mut().reserve(&request)?;
        if let Ok(reservation) = &answer {
            self.postings().hold(&reservation.call);
        }
        Ok(answer)
    }

    /// Writes its changes to the books, and renews the lease. On SQLite the file lock stands for leases.
    pub async fn close(mut self) -> Result<()> {
        let now = self.now().await?;
        let (view, _) = self.head.take().expect("it has been read");
        let Replica {
            owner,
            commits,
            has_left,
            ..
        } = self.replica;
        let until = if has_left.get() { now - LEASE } else { now + LEASE };
        let lease = Lease {
            owner,
            until,
            commits,
        };
        let postings = self.postings.take();
        match view {
            View::Shared(books) => books.into_inner().write(self.db, &lease, postings),
            View::Exclusive(books) => {
                let mut books = books.into_inner();
                books.post(&postings)?;
                books.write(self.db).await?;
                if self.db.is_shared() {
                    lease.write_as_posted(self.db)
                } else {
                    Ok(())
                }
            }
        }
    }

    async fn head(&self) -> Result<&(View, Timestamp)> {
        let read = async || {
            Ok(match self.lock {
                Lock::Shared => {
                    let (books, now) = SharedBooks::read(self.db, self.owner()).await?;
                    (View::Shared(books.into()), now)
                }
                Lock::Exclusive => {
                    let (books, now) = Books::read(self.db).await?;
                    (View::Exclusive(Box::new(books.into())), now)
                }
            })
        };
        self.head.get_or_try_init(read).await
    }
}

impl Deref for Transaction<'_> {
    type Target = Database;

    fn deref(&self) -> &Database {
        self.db
    }
}
