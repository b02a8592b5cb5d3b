//! Access tokens of the OAuth mock.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::Micros;

#[derive(Default)]
pub struct Tokens {
    expiries: Mutex<HashMap<String, Micros>>,
}

impl Tokens {
    pub fn issue(&self, expiry: Micros) -> String {
        let mut expiries = self.expiries.lock();
        // With the expiry in it, a token from an earlier run is not mistaken for one of this run.
        let token = format!("emulator-{}-{expiry}", expiries.len());
        expiries.insert(token.clone(), expiry);
        token
    }

    pub fn check(&self, header: Option<&str>, required: bool, now: Micros) -> Result<(), &'static str> {
        let Some(header) = header else {
            return if required {
                Err("Request is missing required authentication credential.")
            } else {
                Ok(())
            };
        };
        match header.strip_prefix("Bearer ").and_then(|token| self.expiries.lock().get(token).copied()) {
            Some(expiry) if now < expiry => Ok(()),
            _ => Err("Request had invalid authentication credentials. Expected OAuth 2 access token."),
        }
    }
}
