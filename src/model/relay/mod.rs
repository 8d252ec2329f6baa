//! Passes a caller's own request to a provider, and the reply back. It translates no formats: it checks that the call can be
//! metered, changes only the fields that metering needs, and reads the bill as the reply goes by.

mod content;
mod documents;
mod endpoint;
mod errors;
mod exchange;
mod fields;
mod request;
#[cfg(test)]
mod tests;
mod tree;
mod vocabulary;

pub use self::{
    content::Content,
    endpoint::{Endpoint, Purpose},
    errors::error_reply,
    exchange::{Answer, Exchange, Head},
    request::{CallerRequest, TEMPLATE_TOKENS},
};

/// Why a request cannot be passed on.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Unmeterable(String);

type Result<T> = std::result::Result<T, Unmeterable>;

fn out_of_sight<T>(what: &str) -> Result<T> {
    Err(Unmeterable(format!(
        "Cardinal's proxy does not take {what}, as its cost could not be held to a budget"
    )))
}

fn stored<T>(what: &str) -> Result<T> {
    Err(Unmeterable(format!(
        "Cardinal's proxy does not take {what}, as what the provider stores may be another team's; send the content itself"
    )))
}

/// Google takes a name in two spellings, and servers in Go take it in any case.
fn fold(name: &str) -> Result<String> {
    if !name.is_ascii() {
        return Err(Unmeterable(format!("the field name \"{name:.64}\" is not ASCII")));
    }
    let letters = name.chars().filter(|letter| *letter != '_');
    Ok(letters.map(|letter| letter.to_ascii_lowercase()).collect())
}

fn twice<T>(name: &str) -> Result<T> {
    Err(Unmeterable(format!(
        "the request has the field \"{name:.64}\" twice, and the provider may read the other"
    )))
}

impl From<serde_json::Error> for Unmeterable {
    fn from(error: serde_json::Error) -> Self {
        Self(format!("the request is not valid: {:.200}", error.to_string()))
    }
}
