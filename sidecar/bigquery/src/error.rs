//! Helps to turn the failures of other libraries into an [`Error`].

use crate::{Error, ErrorKind};

/// Joins an error with its sources. Some libraries print a source themselves, so repeats are dropped.
pub(crate) fn causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for source in std::iter::successors(error.source(), |error| error.source()) {
        let cause = source.to_string();
        if !text.contains(&cause) {
            text.push_str(": ");
            text.push_str(&cause);
        }
    }
    text
}

/// Transient, because the call may have been applied and something on the way may be at fault.
pub(crate) fn malformed(problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Transient, format!("cannot understand the answer: {problem}"))
}
