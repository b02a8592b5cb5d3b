//! Waiting for a condition, on any runtime.

use event_listener::Event;

/// Looks again whenever the event is notified.
pub async fn until<T>(event: &Event, mut look: impl FnMut() -> Option<T>) -> T {
    if let Some(found) = look() {
        return found;
    }
    loop {
        let listener = event.listen();
        if let Some(found) = look() {
            return found;
        }
        listener.await;
    }
}
