//! The connections to one provider.

use std::sync::{Mutex, PoisonError};

use reqwest::{Client, Url};

use crate::{bundle::Problem, http::Credentials};

#[derive(Default)]
pub(super) struct Pool(Mutex<Option<Client>>);

impl Pool {
    pub fn client(&self, url: &Url, credentials: &Credentials) -> Result<Client, Problem> {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let client = kept.take().map_or_else(|| credentials.client(url.as_str()), Ok)?;
        Ok(kept.insert(client).clone())
    }

    /// What broke one connection may have broken the idle ones unseen, and a call on each of those would
    /// use up a retry and be unreported.
    pub fn close_idle_connections(&self) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
    }
}
