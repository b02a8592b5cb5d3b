//! Access tokens of the OAuth mock, and who they stand for.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::Micros;

/// Whoever calls without a token.
pub const ADMINISTRATOR: &str = "user:admin@example.com";
/// Whoever has a token, unless the refresh token named another member. On the write path it is everyone.
pub const SERVICE_ACCOUNT: &str = "serviceAccount:bq-cdc@bq-cdc-emulated.iam.gserviceaccount.com";

#[derive(Default)]
pub struct Tokens {
    issued: Mutex<HashMap<String, (Micros, String)>>,
}

impl Tokens {
    pub fn issue(&self, refresh_token: &str, expiry: Micros) -> String {
        let mut issued = self.issued.lock();
        // With the expiry in it, a token from an earlier run is not mistaken for one of this run.
        let token = format!("emulator-{}-{expiry}", issued.len());
        let member = if refresh_token.starts_with("user:") { refresh_token } else { SERVICE_ACCOUNT };
        issued.insert(token.clone(), (expiry, member.to_owned()));
        token
    }

    /// The member that a call is from.
    pub fn check(&self, header: Option<&str>, required: bool, now: Micros) -> Result<String, &'static str> {
        let Some(header) = header else {
            return if required {
                Err("Request is missing required authentication credential.")
            } else {
                Ok(ADMINISTRATOR.to_owned())
            };
        };
        match header.strip_prefix("Bearer ").and_then(|token| self.issued.lock().get(token).cloned()) {
            Some((expiry, member)) if now < expiry => Ok(member),
            _ => Err("Request had invalid authentication credentials. Expected OAuth 2 access token."),
        }
    }
}
